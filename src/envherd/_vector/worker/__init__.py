"""The worker's side of a vector env."""
