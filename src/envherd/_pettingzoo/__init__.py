"""What only `envherd.pettingzoo` uses."""
