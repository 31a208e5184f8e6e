"""Minimum-cost bipartite matching of a batch, as one operator with a static output shape.

On a GPU it is one Triton launch, which a CUDA graph captures. Elsewhere SciPy solves it on the host. That
synchronises a GPU without Triton, where no step is captured anyway.
"""

from importlib import import_module

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fsodbench.methods.ops.triton_support import load_triton_kernels

_MAX_COST = 1e4


@torch.library.custom_op("fsodbench::match_queries", mutates_args=())
def match_queries(costs: Tensor, is_valid: Tensor) -> Tensor:
    """The index of each query's object [P, Q], or -1, that minimises the sum of `costs` [P, M, Q].

    Each object with `is_valid` [P, M] gets one query. If there are more than Q, the first Q do.
    """
    # With finite costs both solvers terminate, and the trainer then reports the non-finite loss.
    costs = costs.float().nan_to_num(_MAX_COST, _MAX_COST, -_MAX_COST).contiguous()
    is_valid = is_valid & (is_valid.cumsum(dim=1) <= costs.shape[2])
    if load_triton_kernels(costs):
        with torch.cuda.device(costs.device):
            objects: Tensor = import_module(f"{__package__}.matching_kernel").launch_matching(costs, is_valid)
        return objects
    objects = torch.full((len(costs), costs.shape[2]), -1)
    for row, problem_costs, is_object in zip(objects, costs.cpu(), is_valid.cpu(), strict=True):
        _, queries = linear_sum_assignment(problem_costs[is_object].numpy())
        row[torch.from_numpy(queries)] = is_object.nonzero()[:, 0]
    return objects.to(costs.device)


@match_queries.register_fake
def _allocate_output(costs: Tensor, is_valid: Tensor) -> Tensor:
    return costs.new_empty(len(costs), costs.shape[2], dtype=torch.long)
