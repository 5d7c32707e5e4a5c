"""What a network may predict, band by band. docs/method.md has the table."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dvdp.diffusion.noise_schedules import Table
from dvdp.diffusion.schedule import Level

# The input is a·m + b·ε, where m is the image averaged down, and d its assumed deviation.
# Each target is a sum of m and ε too, with these gains.
PREDICTIONS: dict[str, Callable[[Table, Table, float], tuple[Any, Any]]] = {
    "eps": lambda a, b, d: (0, 1),
    "v": lambda a, b, d: (-b / d, a * d),
    "x0": lambda a, b, d: (1, 0),
    "flow": lambda a, b, d: (-1, 1),
    "edm": lambda a, b, d: (b / d, -a * d),
}


def target_gains(prediction: str, level: Level) -> tuple[Table, Table]:
    """The gains of m and of ε in the target."""
    of_image, of_noise = PREDICTIONS[prediction](level.a, level.b, level.deviation)
    return np.broadcast_to(of_image, level.b.shape), np.broadcast_to(of_noise, level.b.shape)


def image_gains(prediction: str, level: Level) -> tuple[Table, Table]:
    """The gains of the input and of the target that give m back."""
    of_image, of_noise = target_gains(prediction, level)
    determinant = of_noise * level.a - of_image * level.b
    return of_noise / determinant, -level.b / determinant


def is_blind(prediction: str, level: Level) -> Any:
    """Where the target says nothing of the image, whose estimate is then 0: ε of pure noise."""
    return level.pure_noise & (prediction == "eps")
