"""Matching, AP, error analysis, statistics and stored results. This package never imports torch."""
