"""What the engine does besides stepping. Each feature listens to it, and is made only where it is wanted."""
