"""Looks at the user's program: its objects, its code and its modules. Nothing here runs the user's code.

walk.py gives the parts of any object, and description.py compares two descriptions that were made with it.
code.py says what a function refers to, and reach.py follows that from one function to the next.
evidence/ reads the program's source for the settings that it makes.
"""
