"""Studies and their jobs: planning, training, prediction, cost and attention."""
