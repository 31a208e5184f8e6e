"""Class splits, shots, training sets and episodes."""
