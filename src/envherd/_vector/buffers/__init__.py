"""The results of a step, in the forms that both sides read and write."""
