"""Classifier-free guidance."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from dvdp.diffusion.conditioning import Conditioning, Unconditional, blanks_for
from dvdp.diffusion.denoiser import predict, reduction_of, take_rows
from dvdp.diffusion.provenance import lacks_null_label
from dvdp.diffusion.wrappers import Model, Wrapper, null_label_of

MOST_GUIDANCE = 1000


class Guided(nn.Module, Wrapper):
    """Classifier-free guidance: `unconditional + scale·(conditional − unconditional)`.

    The unconditional call gets the model's `null_label` for `labels`, and the entries of
    `unconditional` for the conditioning of those names. Guidance applies at the network's
    timesteps from `interval[0]` to `interval[1]`. Elsewhere, or at a scale of 1, the result is
    the conditional model's alone.
    """

    wraps = "model"

    def __init__(
        self,
        model: Model,
        scale: float,
        unconditional: Unconditional | None = None,
        interval: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(scale, Real) and not abs(scale) <= MOST_GUIDANCE:
            raise ValueError(f"guidance must be a number within ±{MOST_GUIDANCE}, got {scale}")
        if interval is not None and not (len(interval) == 2 and interval[0] <= interval[1]):
            raise ValueError(f"interval must be a lower and a higher timestep, got {interval}")
        self.null_label = null_label_of(model)
        if self.null_label is None and not unconditional:
            raise ValueError("guidance needs a model with a null_label, or an unconditional input")
        if lacks_null_label(model) and scale != 1:
            raise ValueError("guidance needs a network that was trained with label_dropout")
        self.model = model
        self.scale = scale
        self.unconditional = dict(unconditional or {})
        self.interval = interval
        self.reduction = reduction_of(model)

    def applies(self, timestep: Any) -> Any:
        """Whether a timestep, or each of a tensor's, lies in the interval."""
        if self.interval is None:
            return True
        return (self.interval[0] <= timestep) & (timestep <= self.interval[1])

    def forward(
        self, u: Tensor, t: Tensor, labels: Tensor | None = None, **conditioning: Any
    ) -> Tensor:
        if labels is not None:
            conditioning["labels"] = labels
        if self.scale == 1:
            return predict(self.model, u, t, conditioning)
        blanks = blanks_for(conditioning, self.null_label, self.unconditional)
        if not blanks:
            raise ValueError("guidance needs labels, or an unconditional input")
        dtype = torch.promote_types(u.dtype, torch.float32)
        if (doubled := _doubled(conditioning, blanks, u)) is None:
            given, blank = (
                predict(self.model, u, t, conditioning | change).to(dtype)
                for change in ({}, blanks)
            )
        else:
            both = predict(self.model, torch.cat([u, u]), torch.cat([t, t]), doubled)
            given, blank = both.to(dtype).chunk(2)
        guided = blank.lerp(given, self.scale)
        if self.interval is None:
            return guided
        return guided.where(self.applies(t).view(-1, *(1,) * (u.dim() - 1)), given)


def _doubled(conditioning: Conditioning, blanks: Conditioning, u: Tensor) -> Conditioning | None:
    """The conditioning of one call that does the work of two, if the shapes allow it."""
    doubled: Conditioning = {}
    for name, blank in blanks.items():
        given = conditioning[name]
        if isinstance(given, dict) and isinstance(blank, dict):
            changed = {key: value for key, value in blank.items() if value is not given[key]}
            doubled[name] = _doubled(given, changed, u)
        elif isinstance(given, Tensor) and isinstance(blank, Tensor):
            fits = given.shape == blank.shape and given.shape[:1] == u.shape[:1]
            doubled[name] = torch.cat([given, blank]) if fits else None
        if doubled.get(name) is None:
            return None
    if shared := {name: value for name, value in conditioning.items() if name not in blanks}:
        doubled |= take_rows(shared, torch.arange(len(u), device=u.device).repeat(2), len(u))
    return doubled
