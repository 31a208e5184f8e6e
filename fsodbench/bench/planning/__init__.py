"""Resolving a study and building its job graph."""
