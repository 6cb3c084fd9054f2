"""Tasks and populations: work that goes to whichever worker comes free."""
