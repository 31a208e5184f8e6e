"""Training a detector on a user's images, and predicting with its model file."""
