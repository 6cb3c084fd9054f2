"""The caller's half of inheriting: what is carried to workers, and whether it has arrived."""
