"""One policy in the caller, on many tasks: `envherd.evaluate_policy`."""
