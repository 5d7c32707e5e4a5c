"""Distances between two sets of feature vectors, in float64 and a tile of pairs at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dvdp.common.extras import import_extra

NEIGHBOURS = 3
FEWEST_IMAGES = NEIGHBOURS + 1
_TILE = {"cpu": 512, "cuda": 4096}


class Statistics(NamedTuple):
    """The Gaussian that was fitted to a set's features."""

    mean: Tensor
    covariance: Tensor


def compare(
    samples: Tensor, reference: Tensor, statistics: Statistics | None = None
) -> dict[str, float | None]:
    """Every score of two (N, D) sets on one device. An empty reference leaves only `frechet`."""
    scores: dict[str, float | None] = dict.fromkeys(("kid", "kid_error", "precision", "recall"))
    if len(reference):
        values = *kernel_distance(samples, reference), *precision_recall(samples, reference)
        scores = dict(zip(scores, values, strict=True))
    return {"frechet": frechet_distance(samples, statistics or reference), **scores}


def frechet_metric() -> type:
    return import_extra("torchmetrics.image.fid", "eval").FrechetInceptionDistance  # type: ignore[no-any-return]


def frechet_distance(x: Tensor, y: Tensor | Statistics) -> float:
    """The squared Wasserstein distance between Gaussians fitted to the sets."""
    # Without sync_on_compute=False it would wait for ranks that take no part.
    metric = frechet_metric()(nn.Identity(), input_img_size=x.shape[1:], sync_on_compute=False)
    for features, real in ((x, False), (y, True)):
        if isinstance(features, Statistics):
            # The metric keeps sums. These are those of two images with that mean and covariance.
            mean, covariance = features
            metric.real_features_num_samples += 2
            metric.real_features_sum += 2 * mean
            metric.real_features_cov_sum += covariance + 2 * mean.outer(mean)
        else:
            for rows in features.split(4096):
                metric.update(rows.cpu().double(), real)
    # With fewer images than features, the roots of rounding errors can take it just below 0.
    return max(0.0, float(metric.compute()))


def _tiles(x: Tensor, y: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    size = _TILE[x.device.type]
    for i in range(0, len(x), size):
        rows = x[i : i + size].double()
        for j in range(0, len(y), size):
            yield slice(i, i + size), slice(j, j + size), rows, y[j : j + size].double()


def _kernel_sums(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The row and column sums of KID's cubic kernel, without its diagonal."""
    by_row, by_column = (z.new_zeros(len(z), dtype=torch.float64) for z in (x, y))
    for i, j, rows, columns in _tiles(x, y):
        if x is y and j.start > i.start:
            continue
        kernel = torch.addmm(rows.new_ones(()), rows, columns.T, alpha=1 / x.shape[1]).pow_(3)
        if i == j:
            kernel.diagonal().zero_()
        by_row[i] += kernel.sum(1)
        if x is not y:
            by_column[j] += kernel.sum(0)
        elif i != j:
            by_row[j] += kernel.sum(0)
    return by_row, by_row if x is y else by_column


def kernel_distance(x: Tensor, y: Tensor) -> tuple[float, float]:
    """KID over all pairs, and its jackknife standard error.

    Pairs of equal index are left out between the sets as well as within them. The estimate stays
    unbiased, and a set against itself gives 0.
    """
    shared = min(len(x), len(y))
    pairs = len(x) * len(y) - shared
    crossed = _kernel_sums(x, y)
    total = crossed[0].sum()
    distance, variance = -2 * total / pairs, 0.0
    for own, other, across in ((x, y, crossed[0]), (y, x, crossed[1])):
        n, within = len(own), _kernel_sums(own, own)[0]
        distance += within.sum() / (n * (n - 1))
        partners = len(other) - (torch.arange(n, device=own.device) < shared).double()
        without_each = (within.sum() - 2 * within) / ((n - 1) * (n - 2))
        without_each -= 2 * (total - across) / (pairs - partners)
        variance += (n - 1) * float(without_each.var(correction=0))
    return float(distance), variance**0.5


def _squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    lengths = rows.square().sum(1, keepdim=True) + columns.square().sum(1)
    return lengths.addmm_(rows, columns.T, alpha=-2)


def _squared_radii(x: Tensor) -> Tensor:
    """From each point to its `NEIGHBOURS`-th nearest other one."""
    nearest = x.new_full((len(x), NEIGHBOURS + 1), torch.inf, dtype=torch.float64)
    for i, _, rows, columns in _tiles(x, x):
        distances = _squared_distances(rows, columns)
        # After the first few tiles, most rows find nothing nearer.
        better = (distances.amin(1) < nearest[i, -1]).nonzero()[:, 0]
        known = torch.cat([nearest[i][better], distances[better]], 1)
        nearest[i][better] = known.topk(NEIGHBOURS + 1, largest=False).values
    # A duplicate is at distance 0, give or take rounding.
    return nearest[:, -1] + 1e-12 * torch.linalg.vector_norm(x, dim=1).double().square()


def precision_recall(samples: Tensor, reference: Tensor) -> tuple[float, float]:
    """The share of each set that lies within the other's nearest-neighbour balls."""
    sample_radii, reference_radii = _squared_radii(samples), _squared_radii(reference)
    realistic, covered = (z.new_zeros(len(z), dtype=torch.bool) for z in (samples, reference))
    for i, j, rows, columns in _tiles(samples, reference):
        distances = _squared_distances(rows, columns)
        realistic[i] |= (distances - reference_radii[j]).amin(1) <= 0
        covered[j] |= distances.sub_(sample_radii[i, None]).amin(0) <= 0
    return float(realistic.double().mean()), float(covered.double().mean())
