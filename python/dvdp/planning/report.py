"""A plan as tables and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dvdp.common.extras import import_extra
from dvdp.common.files import atomic_path
from dvdp.diffusion.schedule import TIMESTEPS

_TIMES = (1, 100, 200, 400, 600, 800, TIMESTEPS)
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _decibels(ratio: Any) -> Any:
    with np.errstate(divide="ignore"):  # a band may be empty
        return 10 * np.log10(ratio)


def _words(points: Sequence[int]) -> str:
    return " ".join(map(str, points)) or "none"


def _band_name(band: dict[str, Any]) -> str:
    return "{} at {}×{}".format(band["kind"], *band["size"])


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def describe(plan: dict[str, Any]) -> str:
    times = sorted({*_TIMES, *plan["shown"]})
    bands = [["band", "values", "power", *(f"t={t}" for t in times)]]
    for band in plan["bands"]:
        snr = [
            f"{_decibels(band['snr'][t - 1]):.0f}" if t <= len(band["snr"]) else "" for t in times
        ]
        bands.append([_band_name(band), f"{band['values']:,}", f"{band['power']:.3g}", *snr])

    rows = [["turning points", "nats thrown away", "training", "measured", "sampling", "measured"]]
    for candidate in plan["candidates"]:
        points = candidate["turning_points"]
        notes = [name for name in ("recommended", "configured") if plan[name] == points]
        nats = ", ".join(f"{value:.2g}" for value in candidate["discarded_nats"])
        row = [_words(points) + (f" ({', '.join(notes)})" if notes else ""), nats or "0"]
        for work in ("training", "sampling"):
            for speedup in (candidate["predicted_speedup"], candidate["measured_speedup"]):
                row.append(f"{speedup[work]:.2f}×" if speedup else "-")
        rows.append(row)

    shape = "×".join(map(str, plan["shape"]))
    sampling = "{steps} steps of {sampler}".format(**plan["sampling"])
    measured = f"measured on {plan['measured_on']}" if plan["measured_on"] else "not measured"
    return "\n\n".join(
        [
            f"Signal-to-noise ratio in dB, from {plan['images']:,} images of {shape}, "
            f"with turning points {_words(plan['shown'])}:",
            _table(bands),
            f"Speed-up over plain diffusion for a training step, and for {sampling};\n"
            f"predicted from the network's operations, and {measured}:",
            _table(rows),
            f"recommended: --turning-points {_words(plan['recommended'])}",
        ]
    )


def check_plot(path: Path, overwrite: bool) -> None:
    import_extra("matplotlib.figure", "eval")
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"{path}: a plot is {', '.join(_PLOT_SUFFIXES)}")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists: use another path, or --overwrite")


def save_plot(plan: dict[str, Any], path: Path) -> None:
    figure = import_extra("matplotlib.figure", "eval").Figure((11, 4.2), layout="constrained")
    ratios, speeds = figure.subplots(1, 2, width_ratios=(3, 2))
    for band in plan["bands"]:
        ratios.plot(np.arange(len(band["snr"])) + 1, _decibels(band["snr"]), label=_band_name(band))
    shown = next(c for c in plan["candidates"] if c["turning_points"] == plan["shown"])
    for point, nats in zip(plan["shown"], shown["discarded_nats"], strict=True):
        ratios.axvline(point, color="lightgrey", zorder=0)
        place = {"transform": ratios.get_xaxis_transform(), "rotation": 90, "va": "top"}
        ratios.text(point + 6, 0.98, f"{nats:.2g} nats lost", **place)
    ratios.set(xlabel="t", ylabel="signal-to-noise ratio (dB)", xlim=(0, TIMESTEPS))
    ratios.set_title(f"turning points: {_words(plan['shown'])}")
    ratios.legend(loc="upper right")

    names = ["\n".join(_words(c["turning_points"]).split()) for c in plan["candidates"]]
    for work, colour, shift in (("training", "C0", -0.2), ("sampling", "C1", 0.2)):
        places = np.arange(len(names)) + shift
        predicted = [c["predicted_speedup"][work] for c in plan["candidates"]]
        speeds.bar(places, predicted, 0.4, color=colour, alpha=0.4, label=f"{work}, predicted")
        if plan["measured_on"]:
            measured = [c["measured_speedup"][work] for c in plan["candidates"]]
            speeds.plot(places, measured, "o", color=colour, label=f"{work}, measured")
    speeds.set_xticks(range(len(names)), names)
    speeds.set(xlabel="turning points", title="speed-up over plain diffusion")
    speeds.margins(y=0.25)  # room for the legend
    speeds.legend(loc="upper left", ncols=2, fontsize="small")
    with atomic_path(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=90)
