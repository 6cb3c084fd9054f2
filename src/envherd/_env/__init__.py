"""What every front end does with one env: takes or refuses it, checks its results, and sends its infos."""
