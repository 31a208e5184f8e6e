"""The GPU kernel of `match_queries`: the Hungarian method, by shortest augmenting paths.

Import this module only after `load_triton_kernels` has succeeded.
"""

# mypy: ignore-errors
# Triton compiles these functions from their source, and reads only `tl.constexpr` annotations.

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _read_lane(values, lane, index):
    """`values[index]`, or 0 for an index of -1."""
    return tl.sum(tl.where(lane == index, values, 0))


@triton.jit(do_not_specialize=["object_count", "query_count"])
def _matching_kernel(costs, is_valid, objects, object_count, query_count, BLOCK: tl.constexpr):
    """One program for each problem, and one lane for each query.

    Only the queries' dual variables are stored: a matched pair's reduced cost is zero, which gives the rest.
    """
    problem = tl.program_id(0)
    costs += problem * object_count * query_count
    lane = tl.arange(0, BLOCK)
    is_query = lane < query_count
    duals = tl.zeros([BLOCK], tl.float32)
    owners = tl.full([BLOCK], -1, tl.int32)
    for new_object in range(object_count):
        # Dijkstra's search from the new object, until it reaches an unmatched query.
        distances = tl.full([BLOCK], float("inf"), tl.float32)
        parents = tl.full([BLOCK], -1, tl.int32)
        is_open = is_query
        query = tl.full([], -1, tl.int32)
        distance = tl.full([], 0.0, tl.float32)
        row = tl.where(tl.load(is_valid + problem * object_count + new_object) != 0, new_object, -1)
        while row >= 0:
            reduced = tl.load(costs + row * query_count + lane, is_query, 0.0) - duals
            candidates = distance + (reduced - _read_lane(reduced, lane, query))
            is_shorter = is_open & (candidates < distances)
            distances = tl.where(is_shorter, candidates, distances)
            parents = tl.where(is_shorter, query, parents)
            query = tl.argmin(tl.where(is_open, distances, float("inf")), axis=0).to(tl.int32)
            distance = _read_lane(distances, lane, query)
            is_open = is_open & (lane != query)
            row = _read_lane(owners, lane, query)
        duals += tl.where(is_query != is_open, distances - distance, 0.0)
        # Along the path, each query takes the object of its parent.
        while query >= 0:
            parent = _read_lane(parents, lane, query)
            owner = tl.where(parent >= 0, _read_lane(owners, lane, parent), new_object)
            owners = tl.where(lane == query, owner, owners)
            query = parent
    tl.store(objects + problem * query_count + lane, owners, is_query)


def launch_matching(costs: Tensor, is_valid: Tensor) -> Tensor:
    """`costs` must be finite and contiguous, and no problem may have more valid objects than queries."""
    problem_count, object_count, query_count = costs.shape
    objects = costs.new_empty(problem_count, query_count, dtype=torch.long)
    _matching_kernel[(problem_count,)](
        costs,
        is_valid.to(torch.int32).contiguous(),
        objects,
        object_count,
        query_count,
        BLOCK=triton.next_power_of_2(query_count),
    )
    return objects
