"""Pickling of code, values and exceptions between processes."""
