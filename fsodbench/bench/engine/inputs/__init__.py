"""Model input: decoding, prefetching, the frozen-feature caches, and transfer to the device."""
