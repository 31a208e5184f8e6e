"""One optimisation step that never waits for its device: the schedule and the losses are tensors."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributed, nn

from fsodbench.bench.engine.runtime import Runtime
from fsodbench.errors import UserError
from fsodbench.methods.contract import Batch, FewShotDetector
from fsodbench.methods.ops.constants import TensorCache, get_constant
from fsodbench.methods.stages import Stage
from fsodbench.methods.state import find_module, freeze_modules


class TrainingError(UserError):
    """Training cannot continue."""


def group_parameters(model: FewShotDetector, stage: Stage) -> list[dict[str, Any]]:
    """The optimiser's groups: the trainable parameters by learning rate and weight decay."""
    lr_scales = {
        parameter: stage.lr_scales[name]
        for name in sorted(stage.lr_scales, key=len)
        for parameter in find_module(model, name, "part in `lr_scales`:").parameters()
    }
    groups: dict[tuple[bool, float], list[Tensor]] = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            groups[parameter.ndim < 2, lr_scales.get(parameter, 1.0)].append(parameter)
    return [
        {
            "params": parameters,
            "lr": stage.lr * scale * (2 if is_bias and stage.biases == "double_lr_no_decay" else 1),
            "weight_decay": 0.0 if is_bias and stage.biases != "alike" else stage.weight_decay,
        }
        for (is_bias, scale), parameters in sorted(groups.items())
    ]


class _LossModule(nn.Module):
    """DDP synchronises only the gradients of a `forward`."""

    def __init__(self, model: FewShotDetector) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.model.loss(batch)


class TrainingStep:
    """Each call computes the losses and gradients of a batch, clips them, and updates the weights."""

    def __init__(self, model: FewShotDetector, stage: Stage, runtime: Runtime) -> None:
        freeze_modules(model.train(), stage.frozen)
        if not (groups := group_parameters(model, stage)):
            raise TrainingError(
                f"No parameter is trainable with `frozen` = {list(stage.frozen)}; set `steps = 0`."
            )
        self._runtime = runtime
        self._clip_norm = stage.clip_norm
        self._tensor_cache = TensorCache(is_inference=False)
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._compute_losses: Callable[[Batch], dict[str, Tensor]] = model.loss
        if distributed.is_initialized():
            self._compute_losses = nn.parallel.DistributedDataParallel(
                _LossModule(model), find_unused_parameters=True
            )

        factors = torch.tensor(
            [stage.compute_lr_factor(step) for step in range(stage.steps)], dtype=torch.float64
        )
        self._lr_table = factors.outer(factors.new_tensor([group["lr"] for group in groups])).to(
            runtime.device, torch.float32
        )
        self._lrs = self._lr_table[:1].clone()
        if stage.optimiser == "adamw":
            self.optimiser: torch.optim.Optimizer = torch.optim.AdamW(
                groups, fused=True, capturable=runtime.device != "cpu"
            )
        else:
            self.optimiser = torch.optim.SGD(groups, momentum=0.9, fused=True)
        for group, lr in zip(self.optimiser.param_groups, self._lrs[0], strict=True):
            group["lr"] = lr  # A view, which each step overwrites.

        self.index = torch.zeros(1, dtype=torch.long, device=runtime.device)
        # For each step: the loss, the gradient's norm, and a bit mask of the terms that are not finite.
        self.history = torch.zeros(stage.steps, 3, device=runtime.device)
        self.term_names: list[str] = []

    def __call__(self, batch: Batch) -> None:
        self.optimiser.zero_grad()
        with self._tensor_cache.activate(), self._runtime.activate():
            named_terms = self._compute_losses(replace(batch, step=self.index[0]))
        self.term_names = list(named_terms)
        terms = torch.stack(list(named_terms.values())).float()
        loss = terms.sum()
        # Otherwise all the jobs of a GPU would share one autograd thread.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        self._update_weights(loss.detach(), terms.detach())

    @torch.no_grad()
    def _update_weights(self, loss: Tensor, terms: Tensor) -> None:
        if distributed.is_initialized():
            distributed.all_reduce(loss := loss / distributed.get_world_size())
        norm = nn.utils.get_total_norm([x.grad for x in self._parameters if x.grad is not None])
        if self._clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self._clip_norm, norm)
        torch.index_select(self._lr_table, 0, self.index, out=self._lrs)
        self.optimiser.step()
        bits = get_constant(tuple(2.0**index for index in range(len(terms))), terms.device)
        failed_terms = (bits * (terms - terms).isnan()).sum()
        self.history.index_copy_(0, self.index, torch.stack([loss, norm.to(loss), failed_terms])[None])
        self.index += 1
