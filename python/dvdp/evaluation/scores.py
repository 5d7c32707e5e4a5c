"""Compares samples with reference images, and bounds a run's likelihood of them."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dvdp.common.config import DEFAULT_FEATURES, TrainConfig
from dvdp.common.progress import progress_bar
from dvdp.common.ranks import choose_device
from dvdp.diffusion.likelihood import Bound, variational_bound
from dvdp.evaluation.features import Features, exact_convolutions, load_features
from dvdp.evaluation.inputs import (
    Selection,
    check_channels,
    is_run,
    open_set,
    range_is_shared,
    sampled_rgb,
)
from dvdp.evaluation.metrics import FEWEST_IMAGES, Statistics, compare, frechet_metric
from dvdp.evaluation.statistics import only_statistics, stored_statistics
from dvdp.runs.run import Run, load_run

FID_SAMPLES = 50_000


class Judge:
    """Scores sets of samples against one reference: its images, its statistics, or both."""

    def __init__(
        self, features: Features, reference: Selection | None, statistics: Statistics | None = None
    ) -> None:
        frechet_metric()  # A missing library must show before the work, not after it.
        self.features, self.statistics = features, statistics
        self.reference, self.whole = torch.empty(0), statistics is not None
        if reference is not None:
            _check_count("the reference", len(reference))
            self.reference = features.cached(reference.rgb, len(reference))
            self.whole |= len(reference) == len(reference.images)

    def score(self, batches: Iterable[Tensor], count: int) -> dict[str, Any]:
        features, batches = self.features, iter(batches)
        first = next(batches)
        found = features.of(chain([first], batches), count, "samples").to(features.device)
        name = "FID" if count >= FID_SAMPLES else f"FID-{count}"
        name += "" if self.whole else " (part of the reference)"
        scores = compare(found, self.reference.to(features.device), self.statistics)
        return scores | {
            "frechet_name": name if features.canonical else "Fréchet distance (not FID)",
            "features": features.name,
            "weights": features.weights[:16],
            "resize": features.resize,
            "size": list(first.shape[2:]),
            "samples": count,
            "reference": len(self.reference),
            "reference_statistics": self.statistics is not None,
        }

    def score_run(
        self, run: Run, count: int, batch_size: int | None = None, **options: Any
    ) -> dict[str, Any]:
        scores = self.score(sampled_rgb(run, count, batch_size, **options), count)
        stated = {name: v for name, v in options.items() if isinstance(v, str | int | float)}
        sampler = options.get("sampler", run.config.sampler)
        own = run.config.sample_steps if sampler == run.config.sampler else None
        moves = run.process.plan(sampler, options.get("steps", own))
        steps = len(moves) - len(run.process.turning_points)
        sampling = {"sampler": sampler, "steps": steps, "seed": 0} | stated
        return scores | {"step": run.step, "sampling": sampling}


def evaluate(
    samples: Any,
    reference: Any,
    *,
    features: str | PathLike[str] | None = DEFAULT_FEATURES,
    count: int | None = None,
    reference_count: int | None = None,
    size: int | str | Sequence[int] | None = None,
    channels: int | None = None,
    layout: str | None = None,
    value_range: Sequence[float] | None = None,
    split: str | None = None,
    image_column: str | None = None,
    bound: bool = False,
    bound_count: int = 1000,
    bound_steps: int = 100,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    **sampling: Any,
) -> dict[str, Any]:
    """The scores of `samples` against `reference`, and the protocol that they were taken under.

    Both are anything that `train` takes as data. `samples` may also be a `Run` or its path, with
    `sampling` as the options of `Run.sample`; `bound` then adds its bits per dimension on the
    reference. `split` and `image_column` choose within the reference. See docs/evaluation.md.
    """
    if features is None and not bound:
        raise ValueError("nothing to measure: without features, ask for the bound")
    for name, value in (("count", count), ("reference_count", reference_count)):
        if value is not None:
            _check_count(name, value)
    for name, value in (("bound_count", bound_count), ("batch_size", batch_size)):
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")
    reading = {"size": size, "channels": channels, "layout": layout, "value_range": value_range}
    given: dict[str, Any] = {name: v for name, v in reading.items() if v is not None}
    config = TrainConfig.from_preset(conditional=False, **given)

    of_images = {
        "bound": bound,
        "reference_count": reference_count,
        "split": split,
        "image_column": image_column,
    }
    if (no_images := only_statistics(reference)) and any(of_images.values()):
        option = next(filter(of_images.get, of_images))
        raise ValueError(f"{option} needs reference images, and {reference} has only statistics")

    run, weights, shared = None, {}, True
    if is_run(samples):
        if not isinstance(samples, Run) and "ema" in sampling:
            weights = {"ema": sampling.pop("ema")}
        run = samples if isinstance(samples, Run) else load_run(samples, device=device, **weights)
        _try_sampling(run, sampling)
        config = _reading_for(run, config, given, bound)
        shared = value_range is None and range_is_shared(config.value_range)
    elif bound or sampling:
        raise ValueError(f"{min(sampling, default='bound')} needs a run as the samples, not images")
    place = run.device if run and device is None else choose_device(device)
    network = None if features is None else load_features(features, place)
    statistics = stored_statistics(reference, network) if network else None

    with TemporaryDirectory(prefix="dvdp-eval-") as scratch:
        chosen = None
        if network and not run:
            config = config if size else replace(config, size=(network.side,))
            cache = Path(scratch, "samples")
            images = open_set(samples, config, cache, keep_size=not size, shared=not no_images)
            chosen, config = Selection.of(images, count), replace(config, size=images.shape[1:])
            _check_count("the samples", len(chosen))
            check_channels(images.shape[0])
        cache = Path(scratch, "reference")
        config = replace(config, split=split, image_column=image_column)
        real = None if no_images else open_set(reference, config, cache, shared=shared)
        scores: dict[str, Any] = {}
        if run and bound and real:
            images_to_bound = Selection.of(real, bound_count)
            scores = _bound(run, images_to_bound, bound_steps, batch_size, sampling.get("seed", 0))
        if network is None:
            return scores
        judge = Judge(network, Selection.of(real, reference_count) if real else None, statistics)
        if chosen is not None:
            return judge.score(chosen.rgb(), len(chosen))
        assert run
        count = count or (FID_SAMPLES if statistics else min(len(judge.reference), FID_SAMPLES))
        scores = judge.score_run(run, count, batch_size, **sampling) | scores
        scores["sampling"] |= weights
        return scores


def _check_count(name: str, count: int) -> None:
    if count < FEWEST_IMAGES:
        raise ValueError(f"{name} must come to at least {FEWEST_IMAGES} images, got {count}")


def _try_sampling(run: Run, sampling: dict[str, Any]) -> None:
    """One network call finds a bad option, which would otherwise wait for the whole reference."""

    def stop(state: object) -> None:
        raise InterruptedError

    trial: dict[str, Any] = sampling | {"callback": stop}
    with suppress(InterruptedError):
        run.sample(1, **trial)


def _reading_for(run: Run, config: TrainConfig, given: dict[str, Any], bound: bool) -> TrainConfig:
    """The reference is read as the run's own data was."""
    if "size" in given and config.size != run.config.size:
        raise ValueError(f"the run makes images of size {run.config.size}, not {config.size}")
    if bound and run.vae:
        raise ValueError("a latent run has no bound on the likelihood of pixels")
    if bound and run.conditioning:
        raise ValueError(
            f"the bound takes only classes, and this run needs {min(run.conditioning)}"
        )
    names = "size", "layout", "value_range", "crop", "resize"
    own = {name: getattr(run.config, name) for name in names}
    own["channels"] = run.shape[0] if not run.vae and run.shape[0] in (1, 4) else None
    return TrainConfig(conditional=None if bound and run.classes else False, **own | given)


def _bound(
    run: Run, chosen: Selection, steps: int, batch_size: int | None, seed: int
) -> dict[str, Any]:
    images = chosen.images
    if images.shape != run.shape:
        raise ValueError(f"the run models images of shape {run.shape}, not {images.shape}")
    given_class = bool(images.classes) and set(images.classes) <= set(run.classes)
    if run.classes and not given_class and not run.config.label_dropout:
        raise ValueError("the bound of this conditional run needs a reference with its classes")
    numbers = np.array([run.classes.index(name) for name in images.classes if given_class])
    parts: list[Bound] = []
    with progress_bar("bound", total=len(chosen), unit="image", leave=False, delay=2) as bar:
        first = 0
        for pixels, labels in chosen.batches(batch_size or run.batch_size):
            options: dict[str, Any] = {"steps": steps, "seed": seed, "first": first}
            if run.classes:
                own = numbers[labels] if given_class else np.full(len(pixels), len(run.classes))
                options["labels"] = torch.from_numpy(own).to(run.device)
            with exact_convolutions():
                pixels = pixels.to(run.device)
                parts.append(variational_bound(run.process, run.model, pixels, **options))
            first += len(pixels)
            bar.update(len(pixels))
    terms = {name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])}
    totals = Bound(**terms).total
    if not totals.isfinite().all():
        raise FloatingPointError("the bound is not finite: the weights have failed")
    error = float(totals.std()) / math.sqrt(len(totals)) if len(totals) > 1 else None
    facts = {"images": len(totals), "steps": steps, "given_class": given_class}
    return {
        "bits_per_dim": float(totals.mean()),
        "bits_per_dim_error": error,
        "bound": {name: term.mean(0).tolist() for name, term in terms.items()} | facts,
        "step": run.step,
    }


def describe(scores: dict[str, Any]) -> str:
    """The result of `evaluate`, for people."""
    rows = []
    if "frechet" in scores:
        rows.append((scores["frechet_name"], f"{scores['frechet']:.2f}"))
        counts = f"{scores['samples']:,} samples"
        if scores["reference"]:
            counts += f", {scores['reference']:,} reference images"
            rows += [
                ("KID", f"{scores['kid']:.4g} ± {scores['kid_error']:.2g} (standard error)"),
                ("precision", f"{scores['precision']:.3f}"),
                ("recall", f"{scores['recall']:.3f}"),
            ]
        if scores["reference_statistics"]:
            counts += "; the distance is to the reference's stored statistics"
        rows += [
            ("features", scores["features"]),
            ("resize", "from {}×{}, ".format(*scores["size"]) + scores["resize"]),
            ("counts", counts),
        ]
    if "sampling" in scores:
        rows.append(("sampling", ", ".join(f"{k} {v}" for k, v in scores["sampling"].items())))
    if bound := scores.get("bound"):
        error = scores["bits_per_dim_error"]
        value = f"{scores['bits_per_dim']:.3f}" + ("" if error is None else f" ± {error:.3f}")
        given = ", given their class" if bound["given_class"] else ""
        rows.append(("bits per dimension", f"at most {value} on {bound['images']:,} images{given}"))
        for name in ("decoder", "stages", "turning_points", "prior"):
            terms = ", ".join(f"{term:.4g}" for term in np.atleast_1d(bound[name]))
            rows.append((f"  {name.replace('_', ' ')}", terms or "none"))
    if scores.get("step"):  # A stock pipeline has none.
        rows.append(("checkpoint", f"step {scores['step']:,}"))
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:{width}}  {value}" for name, value in rows)
