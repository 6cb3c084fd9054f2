"""What runs in the other Python. `boot` sends these modules there as one piece of text.

They must run on Python 3.8, with only the standard library. NumPy is used if it is there, and may be any version.
They import each other by `from envherd... import name`, and nothing else of envherd but `system/monitor.py`.
"""
