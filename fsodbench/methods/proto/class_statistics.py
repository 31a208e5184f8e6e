"""What base training learns about frozen features, kept for a fine-tuning that sees only the shots."""

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from fsodbench.methods.ops.backend import disable_autocast


class ClassStatistics(nn.Module):
    """Each class's mean vector, and how vectors vary within a class, from running sums."""

    counts: Tensor
    sums: Tensor
    products: Tensor
    metric: Tensor

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(classes))
        self.register_buffer("sums", torch.zeros(classes, width))
        self.register_buffer("products", torch.zeros(width, width))
        self.register_buffer("metric", torch.eye(width))

    def add_vectors(self, vectors: Tensor, labels: Tensor) -> None:
        """Accumulate vectors [R, width]. Rows with the label -1 are padding."""
        with disable_autocast(vectors.device):
            vectors = vectors * (labels >= 0)[:, None]
            one_hot = (labels == torch.arange(len(self.counts), device=labels.device)[:, None]).to(vectors)
            parts = one_hot.sum(dim=1), one_hot @ vectors, vectors.T @ vectors
        for total, part in zip((self.counts, self.sums, self.products), parts, strict=True):
            if distributed.is_initialized():  # Each rank sees a part of the batch.
                distributed.all_reduce(part)
            total.add_(part)

    def add_shots(self, shots: Tensor) -> None:
        """Grow to the classes of `shots` [N, K, width], and fix the metric from all that has been seen.

        The metric shrinks the directions in which one class varies, such as size and surroundings, which are
        most of what a single shot gets wrong. Without base classes to learn it from, it stays the identity.
        """
        ways, count, width = shots.shape
        if self.counts.any():
            sums, counts = self.sums.double(), self.counts.double().clamp(min=1)
            variances, directions = torch.linalg.eigh(self.products - sums.T @ (sums / counts[:, None]))
            gains = (variances.clamp(min=0) / variances.mean().clamp(min=1e-6) + 1).rsqrt()
            self.metric = (directions * gains @ directions.T).float()
        self.counts = F.pad(self.counts, (0, ways - len(self.counts)))
        self.sums = F.pad(self.sums, (0, 0, 0, ways - len(self.sums)))
        self.add_vectors(
            shots.view(-1, width), torch.arange(ways, device=shots.device).repeat_interleave(count)
        )

    def forward(self, vectors: Tensor) -> Tensor:
        """Unit vectors under the metric."""
        return F.normalize((vectors @ self.metric).float(), dim=-1)
