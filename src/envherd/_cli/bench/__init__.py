"""`envherd bench`."""
