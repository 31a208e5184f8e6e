"""The command line.

Each module lists its slow imports in `__lazy_modules__`, so that a command loads only what it uses. Python
versions before 3.15 ignore that list and import everything at start-up.
"""
