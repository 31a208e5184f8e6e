"""VFA: regions are classified under the variational features of a random class (Han et al., 2023)."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.fusion import EncodedShots, Fusion, apply_class_rows
from fsodbench.methods.ops.random import draw_normal
from fsodbench.methods.rcnn.paper_settings import SHORT_SIDES_PX, tabulate_schedules
from fsodbench.methods.registry import Method, register, register_method


def compute_gaussian_divergence(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) ‖ N(0, 1)), summed over the last axis."""
    return (mean.square() + log_variance.exp() - 1 - log_variance).sum(dim=-1) / 2


@register("fusion", "vfa")
class VariationalFusion(Fusion):
    """[f, f * sigmoid(mu + sigma)], for a head with `split_inputs`. A VAE of p gives mu and sigma."""

    def __init__(self, width: int, *, divergence_weight: NonNegativeFloat = 0.00025) -> None:
        super().__init__(width)
        self.output_width = 2 * width
        self.divergence_weight = divergence_weight
        self.encoder = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.LeakyReLU())
        self.mean = nn.Linear(width, width)
        self.log_variance = nn.Linear(width, width)
        self.decoder = nn.Sequential(
            nn.Linear(width, width), nn.Linear(width, width), nn.BatchNorm1d(width), nn.Sigmoid()
        )

    def _encode_vectors(self, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """mu, log sigma^2 and the gates, each [N, D]."""
        hidden = self.encoder(vectors)
        mean, log_variance = self.mean(hidden).float(), self.log_variance(hidden).float()
        return mean, log_variance, (mean + (log_variance / 2).exp()).sigmoid()

    def encode_shots(self, shot_vectors: Tensor, seeds: Tensor) -> EncodedShots:
        vectors = shot_vectors.flatten(0, 1).float()
        if self.training and len(vectors) < 2:
            raise StudyError(
                "VFA's batch norm needs two supports in a step; raise `ways` or `support_shots`."
            )
        mean, log_variance, gates = self._encode_vectors(vectors)
        noise = draw_normal(seeds[:1], "latent noise", mean.numel()).view_as(mean)
        reconstruction = self.decoder(mean + (log_variance / 2).exp() * noise).float()
        losses = {
            "reconstruction": F.mse_loss(reconstruction, vectors),
            "divergence": self.divergence_weight * compute_gaussian_divergence(mean, log_variance).mean(),
        }
        return EncodedShots(
            gates.view_as(shot_vectors).mean(dim=1), reconstruction.view_as(shot_vectors), losses
        )

    def forward(self, features: Tensor, vectors: Tensor) -> Tensor:
        """`vectors` are gates, as `encode_shots` returns them."""
        return torch.cat(torch.broadcast_tensors(features, features * vectors), dim=-1)

    def fold_heads(self, vectors: Tensor, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
        plain, gated = weight.chunk(2, dim=-1)
        return {"weight": plain + gated * self._encode_vectors(vectors)[2][:, None], "bias": bias}

    def apply_folded_heads(self, features: Tensor, folded: dict[str, Tensor]) -> Tensor:
        return apply_class_rows(features, folded)


_SAMPLING = {"batch": 32, "augment": {"short_sides_px": SHORT_SIDES_PX}}
_PAPER = {
    "support": {"mode": "whole"},
    "base": _SAMPLING | {"steps": 18_000, "lr": 0.02, "warmup_steps": 100, "drops": [12_000, 16_000]},
    "finetune": _SAMPLING
    | tabulate_schedules([400, 800, 1200, 1600, 2000])
    | {"frozen": ["backbone", "rpn", "regions"]},
}

register_method(
    Method(
        "vfa",
        detector="rcnn",
        fusion="vfa",
        settings={
            "detector": {"pairing": "random", "rpn_gradient_scale": 0.0},
            "head": {"split_inputs": True},
        },
        recipes={"paper": _PAPER},
    )
)
