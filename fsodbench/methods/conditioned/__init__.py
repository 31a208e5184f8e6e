"""Two-stage detectors whose RPN and head run once for each pair of an image and a class."""
