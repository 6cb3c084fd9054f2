"""The caller's side: starts workers, waits for them, restarts them and closes them."""
