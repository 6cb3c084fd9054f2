"""`envherd top`."""
