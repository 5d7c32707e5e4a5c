"""Clipping, AdamW and the moving average, on parameters that are views of flat buffers."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

# Each parameter starts on a cache line of its own, and the gradient's norm is taken row by row.
_ALIGNMENT, _ROW = 64, 4096
# The update takes this many values at a time: what a CPU's cache holds, and few launches on a GPU.
_CPU_PIECE, _GPU_PIECE = 2**20, 2**24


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
            ends.append(total := _round_up(total, _ROW))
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

    def holds_the_parameters(self) -> bool:
        name, offset = next(iter(self._offsets.items()))
        return self.parameters[name].data_ptr() == self.weights.data_ptr() + 4 * offset

    def _pieces(self) -> Iterator[tuple[slice, Tensor]]:
        start = 0
        for buffer in self.gradient_buffers:
            for piece in buffer.split(_CPU_PIECE if buffer.is_cpu else _GPU_PIECE):
                yield slice(start, start := start + len(piece)), piece

    def update(
        self,
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        clip_norm: float,
        ema_decay: float,
        loss_scale: Tensor | None,
    ) -> Tensor:
        """Uses up the gradients. Returns whether they were not finite, and so changed nothing."""
        pieces = list(self._pieces())
        first = pieces[0][1]
        # One buffer serves all pieces: on a CPU a fresh one costs more than filling it.
        room = self.weights.new_empty(0 if first.dtype == torch.float32 else len(first))

        def widened(piece: Tensor) -> Tensor:
            return piece if piece.dtype == torch.float32 else room[: len(piece)].copy_(piece)

        def row_norms(piece: Tensor) -> Tensor:
            rows = (widened(piece) if piece.is_cpu else piece).view(-1, _ROW)
            return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)  # type: ignore[no-any-return]

        # Row by row, the sum is accurate, and does not depend on the number of threads.
        norm = torch.cat([row_norms(piece) for _, piece in pieces]).norm()
        skipped = ~norm.isfinite()
        divisor, found_inf = loss_scale, skipped.float()
        if clip_norm:
            divisor = (norm / clip_norm).clamp(min=1 if loss_scale is None else loss_scale)
        counts = self._updates.float().repeat(len(pieces))  # AdamW raises the count it is given
        self._updates += ~skipped
        # The decay is (1 + n) / (10 + n) at first, so that the average forgets the initial weights.
        rate = (9 / (10 + self._updates)).clamp(min=1 - ema_decay) * ~skipped
        for (place, gradient), count in zip(pieces, counts, strict=True):
            weights = self.weights[place]
            adamw(
                [weights],
                [widened(gradient)],
                [self._mean[place]],
                [self._square[place]],
                [],
                [count],
                fused=True,
                grad_scale=divisor,
                found_inf=found_inf,
                amsgrad=False,
                beta1=betas[0],
                beta2=betas[1],
                lr=lr,
                weight_decay=weight_decay,
                eps=1e-8,
                maximize=False,
            )
            self.ema[place].lerp_(weights, rate)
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
