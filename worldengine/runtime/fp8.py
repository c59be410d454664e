"""Matrix products in 8-bit floating point, with a scale for each token and each output channel."""

import torch
from torch import Tensor, nn

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    scale = rows.abs().amax(1, keepdim=True).float().clamp_min(1e-12) / _LARGEST
    return (rows / scale).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn), scale


class Fp8Linear(nn.Module):
    def __init__(self, linear: nn.Linear):
        super().__init__()
        self.dtype = linear.weight.dtype
        self.weight, self.scale = map(nn.Buffer, quantise(linear.weight.detach()))
        self.bias = nn.Buffer(linear.bias.detach().bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        rows, scale = quantise(x.flatten(0, -2).to(self.dtype))
        y = torch._scaled_mm(
            rows,
            self.weight.T,
            scale,
            self.scale.T,
            self.bias,
            out_dtype=torch.bfloat16,  # the only type that row-wise scaling gives on every card
            use_fast_accum=True,
        )
        return y.view(*x.shape[:-1], -1).to(self.dtype)
