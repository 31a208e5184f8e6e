"""The cost of a model: parameters, multiply-accumulates, latency and memory."""
