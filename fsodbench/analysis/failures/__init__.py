"""Where a detector fails: the outcome of each object and detection, and summaries of those."""
