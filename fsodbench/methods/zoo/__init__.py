"""The built-in methods. Each file here is named after its method and opens with a one-line summary."""
