"""Tensor operators with static output shapes, and the backends that run them."""
