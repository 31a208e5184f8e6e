"""Confidence intervals for paired differences."""
