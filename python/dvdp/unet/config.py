"""The shape of a UNet, and the named ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dvdp.common.presets import NETWORKS


@dataclass(frozen=True)
class UNetConfig:
    """The shape of a `UNet`. Level i works at 1/2ⁱ of the input's side, whatever that is."""

    channels: int = 3
    width: int = 128
    multipliers: Sequence[int] = (1, 2, 2, 2)
    blocks: int | Sequence[int] = 2  # for all levels, or for each
    attention_levels: Sequence[int] = (1,)
    head_channels: int = 64
    dropout: float = 0.0
    classes: int = 0
    embedding_channels: int = 0  # of a vector for each image, which joins the time's embedding
    hint_channels: int = 0  # of a map for each image, which joins the input

    def __post_init__(self) -> None:
        # TOML and JSON give lists.
        object.__setattr__(self, "multipliers", tuple(self.multipliers))
        object.__setattr__(self, "attention_levels", tuple(self.attention_levels))
        if isinstance(blocks := self.blocks, list | tuple):
            object.__setattr__(self, "blocks", blocks[0] if len(blocks) == 1 else tuple(blocks))
        optional = ("classes", "embedding_channels", "hint_channels")
        for name in ("channels", "width", "head_channels", *optional):
            value, least = getattr(self, name), int(name not in optional)
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
        if self.width % 4:
            raise ValueError(f"width must be a multiple of 4, got {self.width}")
        if not self.multipliers or any(not isinstance(m, int) or m < 1 for m in self.multipliers):
            raise ValueError(f"multipliers must be positive integers, got {self.multipliers}")
        levels, depths = len(self.multipliers), self.depths
        if len(depths) != levels or any(not isinstance(d, int) or d < 1 for d in depths):
            raise ValueError(
                f"blocks must be a positive integer, or one for each of the {levels} levels "
                f"that multipliers gives, got {self.blocks!r}"
            )
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be in [0, 1), got {self.dropout}")
        last = levels - 1
        for level in (*self.attention_levels, last):
            if level not in range(last + 1):
                raise ValueError(f"attention_levels must lie in 0 to {last}, got {level!r}")
            features = self.width * self.multipliers[level]
            if features > self.head_channels and features % self.head_channels:
                raise ValueError(
                    f"head_channels ({self.head_channels}) must divide the {features} channels "
                    f"of level {level}"
                )

    def check_conditioning(self, count: int, labels: Any, embedding: Any, hint: Any) -> None:
        """Refuses tensors that this network cannot take with `count` images."""
        if labels is not None and not self.classes:
            raise ValueError("this network has no classes, so it takes no labels")
        if labels is not None and labels.shape not in ((), (1,), (count,)):
            raise ValueError(f"labels has shape {tuple(labels.shape)}, not ({count},)")
        for name, value, sides in (("embedding", embedding, ()), ("hint", hint, ("H", "W"))):
            channels = getattr(self, f"{name}_channels")
            if not channels and value is not None:
                raise ValueError(f"this network has no {name}_channels, so it takes no {name}")
            shape = () if value is None else tuple(value.shape)
            fits = len(shape) == 2 + len(sides) and shape[0] in (1, count) and shape[1] == channels
            if channels and not fits:
                wanted = ", ".join(map(str, (count, channels, *sides)))
                raise ValueError(
                    f"this network needs {name} of shape ({wanted}), got {shape or None}"
                )

    @property
    def depths(self) -> tuple[int, ...]:
        """The encoder's blocks at each level. The decoder has one more."""
        blocks: Any = self.blocks
        return blocks if isinstance(blocks, tuple) else (blocks,) * len(self.multipliers)

    @property
    def groups(self) -> int:
        """Groups of every normalisation: 32 at the paper's width, never under 4 channels each."""
        return math.gcd(32, self.width // 4)


UNET_PRESETS = {name: UNetConfig(**fields) for name, fields in NETWORKS.items()}
