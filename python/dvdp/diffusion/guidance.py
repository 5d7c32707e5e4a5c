"""Classifier-free guidance, and the dropout of labels that trains a network for it."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from dvdp.diffusion.denoiser import predict, reduction_of, take_rows
from dvdp.diffusion.provenance import lacks_null_label
from dvdp.diffusion.wrappers import Model, Wrapper, layers_of, null_label_of

LABEL_DROPOUT = 0.1
MOST_GUIDANCE = 1000


def drop_labels(
    model: Model, labels: Any, count: int, rate: float | None, generator: torch.Generator | None
) -> Any:
    """The `labels` of `count` images, each replaced by the model's null label with odds `rate`.

    Like any dropout, it is by default on only in training.
    """
    null_label = null_label_of(model)
    possible = null_label is not None and isinstance(labels, Tensor)
    if rate is None:
        training = torch.is_grad_enabled() and getattr(layers_of(model)[-1], "training", True)
        rate = LABEL_DROPOUT if possible and training else 0
    if not 0 <= rate <= 1:
        raise ValueError(f"label_dropout must be between 0 and 1, got {rate}")
    if not rate:
        return labels
    if not possible:
        raise ValueError("label_dropout needs a tensor of labels, and a model with a null_label")
    device = labels.device if generator is None else generator.device
    draws = torch.rand(count, *(1,) * (labels.dim() - 1), generator=generator, device=device)
    return labels.masked_fill(draws.to(labels.device) < rate, null_label)


class Guided(nn.Module, Wrapper):
    """Classifier-free guidance: `unconditional + scale·(conditional − unconditional)`.

    `model` takes `labels`, and its `null_label` stands for no class. A scale of 1 is the
    conditional model alone; any other makes one call on a doubled batch.
    """

    wraps = "model"

    def __init__(self, model: Model, scale: float) -> None:
        super().__init__()
        if isinstance(scale, Real) and not abs(scale) <= MOST_GUIDANCE:
            raise ValueError(f"guidance must be a number within ±{MOST_GUIDANCE}, got {scale}")
        null_label = null_label_of(model)
        if null_label is None:
            raise ValueError("guidance needs a class-conditional model, one with a null_label")
        if lacks_null_label(model) and scale != 1:
            raise ValueError("guidance needs a network that was trained with label_dropout")
        self.model = model
        self.scale = scale
        self.null_label = null_label
        self.reduction = reduction_of(model)

    def forward(self, u: Tensor, t: Tensor, labels: Tensor, **conditioning: Any) -> Tensor:
        if self.scale == 1:
            return predict(self.model, u, t, {"labels": labels, **conditioning})
        if conditioning:
            twice = torch.arange(len(u), device=u.device).repeat(2)
            conditioning = take_rows(conditioning, twice, len(u))
        conditioning["labels"] = torch.cat([labels, torch.full_like(labels, self.null_label)])
        both = predict(self.model, torch.cat([u, u]), torch.cat([t, t]), conditioning)
        conditional, unconditional = both.to(torch.promote_types(u.dtype, torch.float32)).chunk(2)
        return unconditional.lerp(conditional, self.scale)
