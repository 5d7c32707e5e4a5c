"""Refuses a run that cannot fit in memory. Linux would let it stall, and then kill it."""

from dvdp.common.config import TrainConfig
from dvdp.common.hardware import machine_memory
from dvdp.unet.config import UNetConfig


def least_parameters(unet: UNetConfig) -> int:
    """Those of the 3×3 convolutions that keep, or in the decoder narrow to, a level's width."""
    levels = zip(unet.multipliers, unet.depths, strict=True)
    return sum(9 * (unet.width * m) ** 2 * (4 * depth + 1) for m, depth in levels)


def check_memory(config: TrainConfig, cpu_batch: int = 0) -> None:
    """For the built-in UNet, and for training it on a CPU with `cpu_batch` images at once.

    Only what is certain to be needed counts, so that nothing that could run is refused.
    """
    unet = config.part(UNetConfig, channels=1)
    # Training holds the weights, their gradients, two moments and the average.
    weights = 4 * least_parameters(unet) * (5 if cpu_batch else 1)
    # Backward needs the input of each block of the first level, and of both its convolutions.
    maps = (2 * unet.depths[0] + 1) * (1 if config.activation_checkpointing else 3)
    values = cpu_batch * config.size[0] * config.size[1] * unet.width * unet.multipliers[0] * maps
    activations = values * (4 if config.precision in (None, "fp32") else 2)
    if (needed := weights + activations) > (memory := machine_memory()):
        remedy = (
            "lower width, multipliers or blocks"
            if weights > activations
            else "lower batch_size or size, or raise accumulation"
        )
        raise ValueError(
            f"this needs over {needed / 1e9:,.0f} GB of memory, and the machine has "
            f"{memory / 1e9:,.0f} GB: {remedy}"
        )
