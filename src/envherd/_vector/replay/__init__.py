"""An episode is its generators' states at the reset, and the actions since. This keeps them, and plays them again."""
