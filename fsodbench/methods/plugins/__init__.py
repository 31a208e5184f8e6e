"""Loading plug-ins, and digests of the code that they run."""
