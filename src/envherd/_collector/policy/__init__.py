"""The user's policy: its weights, its calls, and what it remembers."""
