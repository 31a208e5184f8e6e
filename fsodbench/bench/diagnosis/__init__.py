"""The failure explorer's inputs from a study: its stored detections, and what only its models can give."""
