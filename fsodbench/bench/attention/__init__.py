"""Attention maps of a trained model."""
