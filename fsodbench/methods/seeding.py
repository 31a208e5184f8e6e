"""Seeded use of PyTorch's global random number generator, which all threads share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

global_rng_lock = threading.RLock()


@contextmanager
def seed_global_rng(seed: int, device: str = "cpu") -> Iterator[Callable[[], bool]]:
    """Seed the generators of the CPU and of `device`, exclude other threads, and restore both afterwards.

    Yields a function that returns whether either generator has been used.
    """
    gpu = torch.device(device)
    generators = [torch.default_generator]
    if gpu.type == "cuda":
        torch.cuda.init()
        generators.append(
            torch.cuda.default_generators[torch.cuda.current_device() if gpu.index is None else gpu.index]
        )
    with global_rng_lock:
        saved_states = [generator.get_state() for generator in generators]
        seeded_states = [generator.manual_seed(seed).get_state() for generator in generators]
        try:
            yield lambda: not all(map(torch.equal, seeded_states, (x.get_state() for x in generators)))
        finally:
            for generator, state in zip(generators, saved_states, strict=True):
                generator.set_state(state)
