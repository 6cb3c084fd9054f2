"""What runs in a worker: its start-up, its serving loop and its output."""
