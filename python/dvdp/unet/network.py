"""An ADM-style UNet that serves every stage of the process."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dvdp.unet import fast
from dvdp.unet.blocks import Block, zeroed
from dvdp.unet.config import UNET_PRESETS, UNetConfig
from dvdp_kernels.nn import Conv2d, GroupNorm, Linear
from dvdp_kernels.runtime import channels_last


@fast.stock
class UNet(nn.Module):
    """`unet(u, t, labels=None)`, for images of any size that `reduction` divides.

    With classes, `null_label` or no labels at all stand for no class. If the config has channels
    for them, it needs an `embedding` (N, E) and a `hint` (N, C, any, any) too. Setting
    `checkpointing` makes backward run each block again instead of storing what lies inside it.
    """

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config = config
        self.reduction = 2 ** (len(config.multipliers) - 1)
        self.null_label = config.classes if config.classes else None
        self.checkpointing = False
        width, embedding = config.width, 4 * config.width
        sizes = [width * m for m in config.multipliers]
        self.time1 = Linear(width, embedding)
        self.time2 = Linear(embedding, embedding)
        self.label = nn.Embedding(config.classes + 1, embedding) if config.classes else None
        given = config.embedding_channels
        self.projection = Linear(given, embedding) if given else None

        self.stem = Conv2d(config.channels + config.hint_channels, width, 3, padding=1)
        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        skips = [features := width]
        for level, size in enumerate(sizes):
            if level:
                self.down.append(Conv2d(features, features, 3, stride=2, padding=1))
                skips.append(features)
            for _ in range(config.depths[level]):
                self.encoder.append(Block(features, size, level in config.attention_levels, config))
                skips.append(features := size)
        self.middle = nn.ModuleList(Block(features, features, a, config) for a in (True, False))
        for level, size in reversed(list(enumerate(sizes))):
            for _ in range(config.depths[level] + 1):
                attends = level in config.attention_levels
                self.decoder.append(Block(features + skips.pop(), size, attends, config))
                features = size
            if level:
                self.up.append(Conv2d(features, features, 3, padding=1))
        self.norm = GroupNorm(config.groups, features)
        self.head = zeroed(Conv2d(features, config.channels, 3, padding=1))

        # One layer makes every block's scale and shift, in the blocks' order.
        blocks = (*self.encoder, *self.middle, *self.decoder)
        self._splits = [block.features for block in blocks for _ in range(2)]
        self.modulation = Linear(embedding, sum(self._splits))
        self._as_built = fast.describe(self)

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> "UNet":
        if name not in UNET_PRESETS:
            raise ValueError(f"unknown preset {name!r}; choose from {', '.join(UNET_PRESETS)}")
        return cls(replace(UNET_PRESETS[name], **overrides))

    def fast_path(self) -> fast.FastPath | None:
        """The same function on fused kernels, for as long as nothing here has been changed."""
        return fast.FastPath(self) if fast.applies(self, self._as_built) else None

    def forward(
        self,
        u: Tensor,
        t: Tensor,
        labels: Tensor | None = None,
        embedding: Tensor | None = None,
        hint: Tensor | None = None,
    ) -> Tensor:
        path = self.fast_path()
        return (self.run if path is None else path.network())(u, t, labels, embedding, hint)

    def run(
        self, u: Tensor, t: Tensor, labels: Any = None, embedding: Any = None, hint: Any = None
    ) -> Tensor:
        """`forward`, layer by layer."""
        t = torch.as_tensor(t, device=u.device)
        if t.shape not in ((), (1,), u.shape[:1]):
            raise ValueError(f"t has shape {tuple(t.shape)}, not ({len(u)},)")
        self.config.check_conditioning(u.shape[0], labels, embedding, hint)
        time = self.embed(t.reshape(-1), u.dtype)
        return self.denoise(u, self.modulate(time, labels, embedding), hint)

    def embed(self, t: Tensor, dtype: torch.dtype) -> Tensor:
        """One row for each timestep, which need not be an integer."""
        # Half precision cannot tell neighbouring timesteps apart.
        wide, half = torch.promote_types(dtype, torch.float32), self.config.width // 2
        rates = torch.logspace(0, 1 / half - 1, half, 10000, dtype=wide, device=t.device)
        angles = t[:, None].to(wide) * rates
        waves = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
        return self.time2(F.silu(self.time1(waves)))  # type: ignore[no-any-return]

    def modulate(self, rows: Tensor, labels: Tensor | None, embedding: Tensor | None) -> Tensor:
        """All blocks' scales and shifts, given the rows of `embed`."""
        if self.projection is not None and embedding is not None:
            rows = rows + self.projection(embedding.to(rows))
        if self.label is not None:
            if labels is None:
                labels = rows.new_full((1,), self.config.classes, dtype=torch.int64)
            rows = rows + self.label(labels.to(rows.device))
        return self.modulation(F.silu(rows))  # type: ignore[no-any-return]

    def denoise(self, u: Tensor, modulation: Tensor, hint: Tensor | None = None) -> Tensor:
        """The network proper, given the rows of `modulate`: one for each image, or one for all."""
        if u.dim() != 4 or u.shape[1] != self.config.channels:
            raise ValueError(
                f"expected images of shape (N, {self.config.channels}, H, W), got {tuple(u.shape)}"
            )
        if u.shape[2] % self.reduction or u.shape[3] % self.reduction:
            raise ValueError(
                f"sides must be multiples of {self.reduction}, got {u.shape[2]}×{u.shape[3]}"
            )
        if hint is not None:
            hint = hint.to(u)
            if hint.shape[2:] != u.shape[2:]:
                hint = F.adaptive_avg_pool2d(hint, (u.shape[2], u.shape[3]))
            u = torch.cat([u, hint.expand(u.shape[0], -1, -1, -1)], 1)
        rows = iter(modulation.expand(u.shape[0], -1).split(self._splits, 1))
        encoder, decoder, depths = iter(self.encoder), iter(self.decoder), self.config.depths

        skips = [x := self.enter(u)]
        for level, depth in enumerate(depths):
            if level:
                skips.append(x := self.down[level - 1](x))
            for _ in range(depth):
                skips.append(x := self.through(next(encoder), x, next(rows), next(rows)))
        for block in self.middle:
            x = self.through(block, x, next(rows), next(rows))
        for rise, depth in enumerate(reversed(depths)):
            if rise:
                x = self.enlarge(self.up[rise - 1], x)
            for _ in range(depth + 1):
                x = self.through(next(decoder), x, next(rows), next(rows), skips.pop())
        return self.leave(x)

    def enter(self, u: Tensor) -> Any:
        return self.stem(channels_last(u))

    def through(self, block: nn.Module, *inputs: Tensor) -> Any:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)

    def enlarge(self, layer: nn.Module, x: Tensor) -> Any:
        return layer(F.interpolate(x, scale_factor=2.0))

    def leave(self, x: Tensor) -> Any:
        return self.head(F.silu(self.norm(x)))
