"""What the caller and a worker share in memory, and how each waits for the other."""
