"""Whole rollouts, from the vector env's engine and env runner, and the actors' encoding of weights."""
