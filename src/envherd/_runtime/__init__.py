"""Starts, watches, restarts and ends workers for every front end. See docs/architecture.md."""
