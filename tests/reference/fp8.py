"""Block-scaled E4M3 matrices, as FP8 releases store them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

BLOCK = 128
LARGEST = 448.0
SCALE_SUFFIX = "_scale_inv"


def settings() -> dict[str, Any]:
    """Return a quantization_config."""
    return {"activation_scheme": "dynamic", "quant_method": "fp8", "weight_block_size": [BLOCK] * 2}


def narrow(values: Tensor, scale: Tensor) -> Tensor:
    scaled = values.float() / scale.float()
    return scaled.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def spread(scales: Tensor, like: Tensor) -> Tensor:
    """Return the scale of each element of the matrix `like`."""
    rows, columns = like.shape
    return scales.float().kron(torch.ones(BLOCK, BLOCK))[:rows, :columns]


def quantize(matrix: Tensor, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the FP8 matrix and its scales, drawn far apart so that a wrong one shows."""
    headroom = 8 ** torch.rand([math.ceil(size / BLOCK) for size in matrix.shape])
    scales = (headroom * matrix.float().abs().max() / LARGEST).to(scale_dtype)
    return narrow(matrix, spread(scales, matrix)), scales


def round_groups(values: Tensor) -> Tensor:
    """Round to FP8 with a scale for every BLOCK values of a row, as kernels/ops.h says.

    vLLM's per_token_group_quant_fp8 has the same scales, down to a largest value of 1e-10. It
    divides by them where this multiplies by their reciprocals, which can only break a near tie
    the other way.
    """
    rounded = []
    for group in values.float().split(BLOCK, dim=-1):
        scale = group.abs().amax(-1, keepdim=True).clamp(min=2.0**-100) / LARGEST
        rounded.append((group * scale.reciprocal()).to(torch.float8_e4m3fn).float() * scale)
    return torch.cat(rounded, dim=-1)


def dequantize(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with each FP8 matrix in float32, and no scales."""
    values = {name: t for name, t in tensors.items() if not name.endswith(SCALE_SUFFIX)}
    for name, tensor in values.items():
        if name + SCALE_SUFFIX in tensors:
            values[name] = tensor.float() * spread(tensors[name + SCALE_SUFFIX], tensor)
    return values
