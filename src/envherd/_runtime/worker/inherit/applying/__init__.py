"""In a worker: finds where its modules differ from the caller's, and makes them the same as the rules say."""
