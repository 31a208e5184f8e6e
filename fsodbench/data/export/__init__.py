"""Writing detections as label files and drawings."""
