"""Resizing, augmenting, cropping and tiling images."""
