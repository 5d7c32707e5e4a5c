"""An ADM-style UNet that serves every stage of the process."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dvdp.unet.blocks import Attention, Block, zeroed
from dvdp.unet.config import UNET_PRESETS, UNetConfig
from dvdp.unet.fast.weights import Stream, Weights, is_custom
from dvdp_kernels.runtime import has_global_hooks, is_hooked

__all__ = ["UNET_PRESETS", "UNet", "UNetConfig"]


class UNet(nn.Module):
    """`unet(u, t, labels=None)`, for images of any size that `reduction` divides.

    With classes, `null_label` or no labels at all stand for no class. Setting `checkpointing`
    makes backward run each block again instead of storing what lies inside it.
    """

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config = config
        self.reduction = 2 ** (len(config.multipliers) - 1)
        self.null_label = config.classes if config.classes else None
        self.checkpointing = False
        width, embedding = config.width, 4 * config.width
        sizes = [width * m for m in config.multipliers]
        self.time1 = nn.Linear(width, embedding)
        self.time2 = nn.Linear(embedding, embedding)
        self.label = nn.Embedding(config.classes + 1, embedding) if config.classes else None

        self.stem = nn.Conv2d(config.channels, width, 3, padding=1)
        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        skips = [features := width]
        for level, size in enumerate(sizes):
            if level:
                self.down.append(nn.Conv2d(features, features, 3, stride=2, padding=1))
                skips.append(features)
            for _ in range(config.blocks):
                self.encoder.append(Block(features, size, level in config.attention_levels, config))
                skips.append(features := size)
        self.middle = nn.ModuleList(Block(features, features, a, config) for a in (True, False))
        for level, size in reversed(list(enumerate(sizes))):
            for _ in range(config.blocks + 1):
                attend = level in config.attention_levels
                self.decoder.append(Block(features + skips.pop(), size, attend, config))
                features = size
            if level:
                self.up.append(nn.Conv2d(features, features, 3, padding=1))
        self.norm = nn.GroupNorm(config.groups, features)
        self.head = zeroed(nn.Conv2d(features, config.channels, 3, padding=1))

        # One matrix makes every block's scale and shift, in the blocks' order.
        blocks = (*self.encoder, *self.middle, *self.decoder)
        self._splits = [block.features for block in blocks for _ in range(2)]
        self.modulation = nn.Linear(embedding, sum(self._splits))

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> "UNet":
        if name not in UNET_PRESETS:
            raise ValueError(f"unknown preset {name!r}; choose from {', '.join(UNET_PRESETS)}")
        return cls(replace(UNET_PRESETS[name], **overrides))

    def forward(self, u: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.run(Weights(self.compute_dtype()), u, t, labels)

    def compute_dtype(self) -> torch.dtype:
        """The dtype of the activations: autocast's where it is on, else the weights'."""
        weight = self.stem.weight
        kind = weight.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
            return torch.get_autocast_dtype(kind)
        return weight.dtype

    def run(self, weights: Weights, u: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        """`forward`, on weights that the caller has prepared."""
        t = torch.as_tensor(t, device=u.device)
        for name, value in (("t", t), ("labels", labels)):
            if value is not None and value.shape not in ((), (1,), u.shape[:1]):
                raise ValueError(f"{name} has shape {tuple(value.shape)}, not ({len(u)},)")
        return self.denoise(weights, u, self.embed(weights, t.reshape(-1), labels))

    def embed(self, weights: Weights, t: Tensor, labels: Tensor | None = None) -> Tensor:
        """All blocks' scales and shifts, one row per timestep."""
        # Half precision cannot tell neighbouring timesteps apart.
        wide, half = torch.promote_types(weights.dtype, torch.float32), self.config.width // 2
        rates = torch.logspace(0, 1 / half - 1, half, 10000, dtype=wide, device=t.device)
        angles = t[:, None].to(wide) * rates
        waves = torch.cat([angles.cos(), angles.sin()], 1).to(weights.dtype)
        embedding = weights.linear(self.time2, F.silu(weights.linear(self.time1, waves)))
        if self.label is not None:
            if labels is None:
                labels = torch.full_like(t, self.config.classes, dtype=torch.int64)
            embedding = embedding + weights.look_up(self.label, labels.to(t.device))
        elif labels is not None:
            raise ValueError("this network has no classes, so it takes no labels")
        return weights.linear(self.modulation, F.silu(embedding)).to(wide)

    def denoise(self, weights: Weights, u: Tensor, modulation: Tensor) -> Tensor:
        """The network proper, given the rows of `embed`: one for each image, or one for all."""
        self._check_images(u)
        tables = iter(modulation.expand(u.shape[0], -1).split(self._splits, 1))
        seeds = None
        if self.training and self.config.dropout:
            seeds = iter(
                torch.randint(2**63 - 1, (len(self._splits) // 2,), device=u.device).unbind()
            )

        def through(block: nn.Module, h: Stream, skip: Tensor | None = None) -> Any:
            seed = None if seeds is None else next(seeds)
            arguments = (weights, *h, skip, next(tables), next(tables), seed)
            if self.checkpointing and torch.is_grad_enabled():
                return checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=False)
            return block(*arguments)

        # A block's sum is made by whatever reads it next, so that is where its skip comes from.
        h, skips, blocks = weights.enter(self.stem, u), [], self.config.blocks
        for index, block in enumerate(self.encoder):
            if index and index % blocks == 0:
                skips.append(weights.total(h))
                h = weights.convolve(self.down[index // blocks - 1], skips[-1])
            h, entered = through(block, h)
            skips.append(entered)
        h, entered = through(self.middle[0], h)
        skips.append(entered)
        h, entered = through(self.middle[1], h)
        del entered
        for index, block in enumerate(self.decoder):
            if index and index % (blocks + 1) == 0:
                h = weights.enlarge(self.up[index // (blocks + 1) - 1], weights.total(h))
            h = through(block, h, skips.pop())[0]
        return weights.total(weights.normalise(self.norm, h, self.head, silu=True)[0])

    def _check_images(self, u: Tensor) -> None:
        if u.dim() != 4 or u.shape[1] != self.config.channels:
            raise ValueError(
                f"expected images of shape (N, {self.config.channels}, H, W), got {tuple(u.shape)}"
            )
        if u.shape[2] % self.reduction or u.shape[3] % self.reduction:
            raise ValueError(
                f"sides must be multiples of {self.reduction}, got {u.shape[2]}×{u.shape[3]}"
            )


_CONTAINERS_AND_NORM = (UNet, Block, Attention, nn.ModuleList, nn.GroupNorm)


def is_stock(model: object) -> bool:
    """Whether this is our UNet with no code of the user's in it, so that it may be replayed."""
    if has_global_hooks():
        return False
    return type(model) is UNet and not any(
        is_hooked(module) if type(module) in _CONTAINERS_AND_NORM else is_custom(module)
        for module in model.modules()
    )
