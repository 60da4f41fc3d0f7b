"""The sections of the report. Each is a function that yields the blocks of `page.py`, or nothing."""
