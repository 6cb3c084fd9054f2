"""What only `envherd.sb3` uses."""
