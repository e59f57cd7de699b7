"""What the kernels of SSD and of the delta rule share. Both multiply a chunk's tiles."""

from typing import Any

import torch
import triton
import triton.language as tl

# One step keeps at least 2^-64 of the state. That is nothing, and it bounds the running sum, whose
# differences would otherwise lose the small steps that follow a huge one.
LEAST_LOG_DECAY = tl.constexpr(-64.0)


@triton.jit
def load_tile(base, rows, columns, length, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    """Tokens `rows` and channels `columns`, both vectors; zero past the edges."""
    inside = (rows[:, None] < length) & (columns[None, :] < WIDTH)
    return tl.load(base + rows[:, None] * STRIDE + columns[None, :], inside, 0.0)


@triton.jit
def decay(log):
    return tl.exp2(log.to(tl.float32))


def operand_type(dtype: torch.dtype) -> torch.dtype:
    """The type of the products' operands. fp16 would overflow on states, so it takes tf32."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def arithmetic(dtype: torch.dtype) -> dict[str, Any]:
    return {
        "OPERAND": tl.bfloat16 if dtype == torch.bfloat16 else tl.float32,
        "PRECISION": "tf32x3" if dtype == torch.float32 else "tf32",
    }
