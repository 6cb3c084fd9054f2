"""The caller's side of a vector env."""
