"""The platform interface on Windows."""
