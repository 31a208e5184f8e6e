"""Repairing annotations, and detecting copies between training and test images."""
