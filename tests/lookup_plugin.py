"""Cross-attention from query cells to support cells, added to the query.

A plug-in that uses only what docs/adding-a-method.md says. Unlike the template, it makes one map for all
classes, runs on R-CNN, and taps `pairs`.
"""

import torch
from torch import nn

from fsodbench.methods.aggregator import Aggregator
from fsodbench.methods.registry import Method, register, register_method


@register("aggregator", "lookup")
class Lookup(Aggregator):
    per_class = False

    def __init__(self, channels, levels, classes, *, width: int = 16):
        super().__init__(channels, levels, classes)
        self.project = nn.Conv2d(channels, width, 1)
        self.gate = nn.Parameter(torch.tensor(0.1))

    def encode(self, support):
        return {str(level): x.mean(dim=1) for level, x in enumerate(support.levels)}  # [N, C, h, w]

    def forward(self, query, memory):
        return [self.attend_to_support(level, x, memory[str(level)]) for level, x in enumerate(query)]

    def attend_to_support(self, level, x, cells):
        logits = torch.einsum("bdHW,ndhw->bnHWhw", self.project(x), self.project(cells))
        weights = logits.flatten(-2).softmax(-1).view_as(logits)
        self.tap("pairs", lambda: weights, level, level)
        attended = torch.einsum("bnHWhw,nchw->bcHW", weights, cells) / len(cells)
        return (x + self.gate * attended)[:, None]


register_method(Method("lookup", detector="rcnn", aggregator="lookup", fusion="nlf"))
