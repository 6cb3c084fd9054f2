"""The scheduler of `Pool`, `Evaluator`, `evaluate_policy` and `AsyncEnvs`."""
