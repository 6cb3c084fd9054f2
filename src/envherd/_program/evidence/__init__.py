"""In the caller: finds out from the program's code what it has set, and what modules make for themselves.

program.py -> reader.py, expressions.py, calls.py -> stores.py -> verdicts.py -> a `Rule` for each place
which code    follow it through the live objects     what it writes  what that shows
"""
