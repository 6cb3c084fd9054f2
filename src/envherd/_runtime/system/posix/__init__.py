"""The platform interface on Linux and macOS."""
