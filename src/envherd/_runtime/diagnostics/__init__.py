"""Failures as values, and the sentences that describe them."""
