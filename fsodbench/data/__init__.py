"""Readers, checks, class splits, shots, episodes and generated scenes."""
