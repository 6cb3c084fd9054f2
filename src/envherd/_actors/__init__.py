"""Actors that inbox a learner."""
