"""A convolution with the normalisation before it and the additions after it.

Each call leaves the moments of its result for the next one's normalisation, so a residual block
is two kernels, and no pass over an image does anything but feed the tensor cores.
"""

from .autograd import apply, settle
from .dispatch import convolve, serves
from .operands import Call, Norm, Resampling
from .plan import MOST_CHANNELS

__all__ = ["MOST_CHANNELS", "Call", "Norm", "Resampling", "apply", "convolve", "serves", "settle"]
