"""Imports torch and timm with the garbage collector disabled. Only fsodbench's entry points import this.

The two create about a million objects that are never freed, and scanning them takes the garbage collector a
quarter of the import time.
"""

import atexit
import gc
from importlib import import_module

gc.disable()
try:
    import_module("timm")
    gc.freeze()
    # Frozen objects are never finalized, and nanobind, which triton uses, reports them as leaks at exit.
    atexit.register(gc.unfreeze)
finally:
    gc.enable()
