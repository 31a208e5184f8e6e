"""Code that also runs in MMDetection's environment, where fsodbench is not installed.

These modules do not import fsodbench, and they support Python 3.8. `mmdet_server.py` is the script; it loads
the others from this directory.
"""
