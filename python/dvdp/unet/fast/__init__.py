"""All that fuses across layers or freezes weights."""

from dvdp.unet.fast.check import applies, describe, stock
from dvdp.unet.fast.path import FastPath

__all__ = ["FastPath", "applies", "describe", "stock"]
