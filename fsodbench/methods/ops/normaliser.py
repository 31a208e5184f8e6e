"""The count by which a summed loss is divided."""

from torch import Tensor, distributed


def compute_loss_normaliser(count: Tensor, minimum: float = 1.0) -> Tensor:
    """The whole batch's count, at least `minimum`, divided by the number of ranks that share the batch.

    DDP averages gradients over ranks, so dividing by this gives the gradient of a single process.
    """
    total = count.detach().float()
    if not distributed.is_initialized():
        return total.clamp(min=minimum)
    distributed.all_reduce(total := total.clone())
    return total.clamp(min=minimum) / distributed.get_world_size()
