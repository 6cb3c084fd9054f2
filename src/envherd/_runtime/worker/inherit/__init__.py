"""Gives workers what the program set up before it made them. docs/inheriting.md has the rules."""
