"""Actors that feed a learner."""
