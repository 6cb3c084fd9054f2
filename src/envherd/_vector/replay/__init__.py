"""An episode is its generators' states at the reset, and the actions since. This keeps them, and plays them again.

Envs are never pickled for this, because an `EzPickle` env would come back at its starting state without an error.
"""
