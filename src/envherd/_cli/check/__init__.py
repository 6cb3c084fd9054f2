"""`envherd check`. The command runs in the caller, and every probe in a sandbox."""
