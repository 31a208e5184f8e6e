"""Deformable DETR on one level, and its set loss."""
