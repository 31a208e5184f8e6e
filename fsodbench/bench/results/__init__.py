"""Keeping a results directory consistent with a plan and the store."""
