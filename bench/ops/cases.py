"""What the op benchmark measures: each op, pass, shape, dtype and layout."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

A, B, C = (0.9, 1.1), (-0.3, -0.2), (0.1, 0.2)

# Each takes a module of ops, the images, per-sample gains, and the keywords of its noise.
OPS: dict[str, Callable[..., Tensor | tuple[Tensor, ...]]] = {
    "subspace_update": lambda ops, x, y, g, **z: ops.subspace_update(x, A),
    "reverse_step": lambda ops, x, y, g, **z: ops.reverse_step(x, y, A, B),
    "downsample": lambda ops, x, y, g, **z: ops.downsample(x),
    "subspace_update+noise": lambda ops, x, y, g, **z: ops.subspace_update(x, A, C, **z),
    "reverse_step+noise": lambda ops, x, y, g, **z: ops.reverse_step(x, y, A, B, C, **z),
    "solver_step+noise": lambda ops, x, y, g, **z: ops.solver_step(
        x, y, (A, B), A, B, C, clip=1.0, **z
    )[0],
    "q_sample+noise": lambda ops, x, y, g, **z: ops.q_sample(x, 1, g[0], g[1], **z),
    "upsample+noise": lambda ops, x, y, g, **z: ops.upsample(x, 1.0, 0.6, **z),
}
# Noise does not enter a backward pass, so each op has one.
BACKWARD_OPS = [name for name in OPS if name not in ("subspace_update+noise", "reverse_step+noise")]

HOST_COST_SHAPE = (1, 3, 8, 8)
SHAPES = [
    (1, 3, 32, 32),
    (128, 3, 32, 32),
    (64, 4, 64, 64),
    (16, 3, 180, 300),
    (24, 3, 256, 256),
    (6, 3, 720, 1272),
    (8, 3, 1024, 1024),
]


@dataclass(frozen=True)
class Case:
    op: str
    direction: str
    shape: tuple[int, ...]  # of the op's larger side
    dtype: str
    layout: str

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{self.op}-{self.direction}-{shape}-{self.dtype}-{self.layout}"

    @property
    def draws_noise(self) -> bool:
        return self.direction == "forward" and self.op.endswith("+noise")

    def inputs(self, device: str) -> tuple[Tensor, Tensor | None, Any]:
        batch, channels, height, width = self.shape
        if self.op.startswith("upsample"):
            height, width = height // 2, width // 2

        def image() -> Tensor:
            x = torch.randn(batch, channels, height, width, device=device)
            x = x.to(getattr(torch, self.dtype))
            if self.layout == "channels_last":
                x = x.contiguous(memory_format=torch.channels_last)
            return x.requires_grad_(self.direction == "backward")

        gains = [[torch.rand(batch, device=device) for _ in range(2)] for _ in range(2)]
        has_model_out = self.op.startswith(("reverse_step", "solver_step"))
        return image(), image() if has_model_out else None, [tuple(gain) for gain in gains]


CASES = [
    *(Case(op, "forward", HOST_COST_SHAPE, "float32", "contiguous") for op in OPS),
    *(
        Case(op, direction, *variant)
        for direction, ops in (("forward", OPS), ("backward", BACKWARD_OPS))
        for op in ops
        for variant in itertools.product(
            SHAPES, ("float32", "bfloat16"), ("contiguous", "channels_last")
        )
    ),
]
