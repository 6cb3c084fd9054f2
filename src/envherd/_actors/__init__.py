"""Actors that send items to a learner, and read its weights: `envherd.Actors`."""
