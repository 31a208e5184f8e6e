"""Two-stage methods that condition the query or its regions on supports."""
