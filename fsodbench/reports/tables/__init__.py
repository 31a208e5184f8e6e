"""The tables and findings of a report."""
