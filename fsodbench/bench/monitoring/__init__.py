"""Progress, status and disk use."""
