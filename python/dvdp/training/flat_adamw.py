"""Clipping, AdamW and the moving average, on parameters that are views of flat buffers."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dvdp_kernels.ops import adamw

# Each parameter starts on a cache line of its own.
_ALIGNMENT = 64


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class FlatAdamW:
    """Moves `parameters` into one buffer, the matrices first.

    The matrices' gradients are kept in `matrix_gradient_dtype`, and all else in float32.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], matrix_gradient_dtype: torch.dtype
    ) -> None:
        self.parameters, self._offsets, total, ends = parameters, {}, 0, []
        for matrices in (True, False):
            for name, parameter in parameters.items():
                if (parameter.dim() > 1) == matrices:
                    self._offsets[name] = total
                    total += _round_up(parameter.numel(), _ALIGNMENT)
            ends.append(total := _round_up(total, adamw.ROW))
        self.matrix_count = ends[0]

        self.weights = next(iter(parameters.values())).new_zeros(total)
        for name, view in self.views(self.weights).items():
            parameters[name].data = view.copy_(parameters[name].detach())
        self.ema = self.weights.clone()
        self._mean, self._square = (torch.zeros_like(self.weights) for _ in range(2))
        self._updates = self.weights.new_zeros((), dtype=torch.int64)

        if matrix_gradient_dtype == torch.float32:
            self.gradient_buffers = [torch.zeros_like(self.weights)]
            self.gradients = self.views(self.gradient_buffers[0])
        else:
            narrow = self.weights.new_zeros(self.matrix_count, dtype=matrix_gradient_dtype)
            wide = self.weights.new_zeros(total - self.matrix_count)
            self.gradient_buffers = [narrow, wide]
            found = self.views(narrow) | self.views(wide, self.matrix_count)
            self.gradients = {name: found[name] for name in parameters}

    def views(self, flat: Tensor, start: int = 0) -> dict[str, Tensor]:
        """`flat`, cut up like those parameters that it covers if it begins at `start`."""
        return {
            name: flat.as_strided(p.shape, torch.empty_like(p, device="meta").stride(), offset)
            for name, p in self.parameters.items()
            if 0 <= (offset := self._offsets[name] - start) <= len(flat) - p.numel()
        }

    def update(
        self,
        lr: float | Tensor,
        betas: tuple[float, float],
        weight_decay: float,
        clip_norm: float,
        ema_decay: float,
        loss_scale: Tensor | None,
    ) -> Tensor:
        """Uses up the gradients. Returns whether they were not finite, and so changed nothing."""
        norm = adamw.norm(self.gradient_buffers)
        skipped, divisor = ~norm.isfinite(), loss_scale
        if clip_norm:
            divisor = (norm / clip_norm).clamp(min=1 if loss_scale is None else loss_scale)
        # The decay is (1 + n) / (10 + n) at first, so that the average forgets the initial weights.
        rate = (9 / (11 + self._updates)).clamp(min=1 - ema_decay)
        adamw.update(
            adamw.State(self.weights, self._mean, self._square, self.ema),
            self.gradient_buffers,
            adamw.Step(lr, betas, weight_decay, self._updates, divisor, rate, skipped),
        )
        self._updates += ~skipped
        return skipped

    def state(self) -> dict[str, Tensor]:
        """The live tensors, under their stored names."""
        flats = {"ema": self.ema, "exp_avg": self._mean, "exp_avg_sq": self._square}
        views = {
            f"{prefix}.{name}": view
            for prefix, flat in flats.items()
            for name, view in self.views(flat).items()
        }
        return views | {"updates": self._updates}
