"""Settings: recipes, stages, and their resolution for one method."""
