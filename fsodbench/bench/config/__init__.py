"""Study files, their data, and cluster requests."""
