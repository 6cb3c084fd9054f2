"""Whole episodes on an env that is used again and again, for `Evaluator` and `evaluate_policy`."""
