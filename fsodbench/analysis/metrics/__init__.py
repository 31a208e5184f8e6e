"""Matching detections to objects, average precision, and error analysis."""
