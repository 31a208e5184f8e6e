"""Backbones: pixels in, levels of one width out."""
