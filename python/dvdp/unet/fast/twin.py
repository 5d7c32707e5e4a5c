"""The UNet's own `run` and its parts, on an object whose steps are fused."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dvdp.unet.fast.weights import Stream, Weights
from dvdp_kernels.ops.attention import attend


@dataclass(slots=True)
class Pending:
    """What `denoise` passes on for an image. Its reader adds the sum up, and leaves it here."""

    h: Stream


class Twin:
    """For one caller at a time."""

    def __init__(self, unet: Any, weights: Weights) -> None:
        self.unet, self.weights = unet, weights
        self.config, self.reduction, self._splits = unet.config, unet.reduction, unet._splits
        self.encoder, self.middle, self.decoder, self.up = (
            [*layers] for layers in (unet.encoder, unet.middle, unet.decoder, unet.up)
        )
        self.time1, self.time2, self.projection, self.modulation = (
            layer and partial(weights.linear, layer)
            for layer in (unet.time1, unet.time2, unet.projection, unet.modulation)
        )
        self.label = None if unet.label is None else partial(weights.look_up, unet.label)
        self._seeds: dict[Any, Tensor] = {}

    def __call__(self, *inputs: Any, **conditioning: Any) -> Tensor:
        return type(self.unet).run(self, *inputs, **conditioning)  # type: ignore[no-any-return]

    def embed(self, t: Tensor, dtype: object = None) -> Tensor:
        return type(self.unet).embed(self, t, self.weights.dtype)  # type: ignore[no-any-return]

    def modulate(self, *inputs: Tensor | None) -> Tensor:
        rows: Tensor = type(self.unet).modulate(self, *inputs)
        return rows.to(torch.promote_types(rows.dtype, torch.float32))

    def denoise(self, *inputs: Tensor | None) -> Tensor:
        return type(self.unet).denoise(self, *inputs)  # type: ignore[no-any-return]

    @property  # Stored, these would make a cycle that keeps the weights until a collection.
    def down(self) -> list[Any]:
        return [partial(self._reduce, layer) for layer in self.unet.down]

    def enter(self, u: Tensor) -> Pending:
        blocks, self._seeds = (*self.encoder, *self.middle, *self.decoder), {}
        if any(block.dropout.p and block.dropout.training for block in blocks):
            seeds = torch.randint(2**63 - 1, (len(blocks),), device=u.device).unbind()
            self._seeds = {b: s for b, s in zip(blocks, seeds, strict=True) if b.dropout.training}
        return Pending(self.weights.enter(self.unet.stem, u))

    def through(
        self, block: Any, x: Pending, scale: Tensor, shift: Tensor, skip: Pending | None = None
    ) -> Pending:
        inputs = (block, *x.h, skip and skip.h.x, scale, shift, self._seeds.get(block))
        if self.unet.checkpointing and torch.is_grad_enabled():
            options: Any = {"use_reentrant": False, "preserve_rng_state": False}
            h, entered = checkpoint(self._block, *inputs, **options)
        else:
            h, entered = self._block(*inputs)
        x.h = Stream(entered)
        return Pending(h)

    def _block(self, block: Any, *inputs: Any) -> tuple[Stream, Tensor]:
        """The block's output, and its input added up. `checkpoint` wants the stream unpacked."""
        weights, (*h, skip, scale, shift, seed) = self.weights, inputs
        first, entered = weights.normalise(
            block.norm1, Stream(*h), block.conv1, keep=True, skip=skip, silu=True
        )
        options = {"scale": scale, "shift": shift, "silu": True, "dropout_seed": seed}
        options["dropout"] = 0.0 if seed is None else block.dropout.p
        out = weights.join(block.norm2, first, block.conv2, entered, block.shortcut, **options)
        del first
        if (layer := block.attention) is not None:
            qkv, x = weights.project(layer.norm, out, layer.qkv)
            out = weights.add_linear(layer.out, attend(qkv.unflatten(2, (3, layer.heads, -1))), x)
        return out, entered

    def _reduce(self, layer: Any, x: Pending) -> Pending:
        x.h = Stream(self.weights.total(x.h))
        return Pending(self.weights.convolve(layer, x.h.x))

    def enlarge(self, layer: Any, x: Pending) -> Pending:
        return Pending(self.weights.enlarge(layer, self.weights.total(x.h)))

    def leave(self, x: Pending) -> Tensor:
        h, _ = self.weights.normalise(self.unet.norm, x.h, self.unet.head, silu=True)
        return self.weights.total(h)
