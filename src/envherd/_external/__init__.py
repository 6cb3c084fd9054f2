"""`ExternalEnv`: an env that runs in another Python."""
