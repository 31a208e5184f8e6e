"""The failure explorer: a static page of crops, with the tables and figures of an `ErrorAnalysis`."""
