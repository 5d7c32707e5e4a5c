"""All that fuses across layers, freezes weights or replays graphs."""

from dvdp.unet.fast.check import applies, describe, stock
from dvdp.unet.fast.path import FastPath

__all__ = ["FastPath", "applies", "describe", "stock"]
