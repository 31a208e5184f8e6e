"""Adapters for the models of other libraries."""
