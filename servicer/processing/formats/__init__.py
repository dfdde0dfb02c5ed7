"""The output format of each model family: its markup for reasoning, text and tool calls.

`format.py` has the types that describe a format, and `families.py` has one entry per family.
"""
