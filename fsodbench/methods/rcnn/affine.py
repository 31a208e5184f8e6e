"""A learned gain and bias for each channel."""

import torch
from torch import Tensor, nn


class ChannelAffine(nn.Module):
    """Initially the identity. The input has `trailing_axes` axes after its channels."""

    def __init__(self, channels: int, trailing_axes: int = 0) -> None:
        super().__init__()
        self.shape = (channels, *[1] * trailing_axes)
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = (parameter.to(x.dtype).view(self.shape) for parameter in (self.weight, self.bias))
        return torch.addcmul(bias, x, weight)
