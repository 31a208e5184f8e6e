"""Model files, and the conversion of published checkpoints."""
