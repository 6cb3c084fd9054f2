"""What is looked at before the program is forked: what the workers' code can reach, and what that means for a fork."""
