"""Two-stage methods that learn novel classes by fine-tuning, without conditioning on supports."""
