"""Methods whose whole detector runs once for each class, or for each few classes."""
