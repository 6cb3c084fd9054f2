"""`envherd doctor`."""
