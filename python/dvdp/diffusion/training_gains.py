"""What training needs at each time, as tables on its device, so that a loss reads nothing back."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import dvdp_kernels as dk
from dvdp.diffusion import weighting
from dvdp.diffusion.predictions import target_gains
from dvdp.diffusion.schedule import TIMESTEPS, Table

if TYPE_CHECKING:
    from dvdp.diffusion.process import Process


class TrainingGains:
    """The gains of Dᵏx₀ and ε in the input, then in the target, and then that of the error."""

    def __init__(self, process: "Process") -> None:
        self._schedule, self._prediction = process.schedule, process.prediction
        self._weight = process.loss_weight
        self._weight_parameters = process.snr_gamma, process.sigmoid_bias
        # [row, band, t]: the five gains, and then the odds of the times.
        self._whole = np.zeros((6, 2, TIMESTEPS + 1))
        self._whole[:5, :, 1:] = self._rows(self._schedule.stage_at[1:], np.arange(TIMESTEPS) + 1)
        self._whole[5, :, 1:] = weighting.time_odds(
            process.time_distribution, self._schedule, process.time_mean, process.time_std
        )
        self._tables: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self._table(torch.device("cpu"), torch.float32)  # so that no trace builds it

    def at(self, t: Tensor, stage: int, like: Tensor) -> list[Any]:
        """The five gains, each with a value for each image."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        if t.is_floating_point():  # Times between the table's cost a read from the device.
            rows = self._rows(stage, t.cpu().double().numpy())
            table = torch.from_numpy(rows).to(like.device, dtype).contiguous()
        else:
            table = self._table(like.device, dtype)[:5, :, t]
        return [gain.unbind() for gain in table]

    def times(self, draws: Tensor, low: int, high: int) -> Tensor:
        """Turns uniform `draws` into times of the stage from `low` to `high`."""
        odds = self._table(draws.device, draws.dtype)[5, 0, low : high + 1]
        return low + torch.searchsorted(odds, draws, right=True)

    def squared_error(self, output: Tensor, target: Tensor, t: Tensor, stage: int) -> Tensor:
        dtype = torch.promote_types(target.dtype, torch.float32)
        output, target = output.to(dtype), target.to(dtype)
        if self._weight == "uniform":
            return torch.nn.functional.mse_loss(output, target, reduction="none")
        weight = self.at(t, stage, target)[4]
        if stage < self._schedule.stages - 1:
            return dk.subspace_update(output - target, weight).square()
        # The smallest stage may have odd sides, and its bands have equal weights.
        return ((output - target) * weight[0].view(-1, *(1,) * (output.dim() - 1))).square()  # type: ignore[no-any-return]

    def _table(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        if (device, dtype) not in self._tables:
            self._tables[device, dtype] = torch.from_numpy(self._whole).to(device, dtype)
        return self._tables[device, dtype]

    def _rows(self, stage: Any, t: Any) -> Table:
        level, prediction = self._schedule.at(stage, t), self._prediction
        of_image, of_noise = target_gains(prediction, level)
        weights = weighting.loss_weights(self._weight, prediction, level, *self._weight_parameters)
        rows = level.signal / level.norm, level.b, of_image / level.peak, of_noise, np.sqrt(weights)
        return np.stack([row.T for row in rows])
