"""The settings of `TrainConfig` as options."""

import argparse
from collections.abc import Sequence
from dataclasses import fields

from dvdp.common.config import TrainConfig
from dvdp.common.presets import PRESETS
from dvdp.common.setting_values import as_option

_HEADINGS = {
    "size": "data",
    "turning_points": "process",
    "noise_schedule": "noise schedule",
    "loss_weight": "loss",
    "pretrained": "network",
    "steps": "optimization",
    "device": "hardware",
    "log_every": "logs, previews and checkpoints",
    "val_data": "validation and evaluation",
}


def _preset_values(name: str, presets: Sequence[TrainConfig]) -> str:
    """Such as " [tiny: 32; others: 128]", or " [default: 100]" if all presets agree."""
    groups: dict[str, list[str]] = {}
    for config in presets:
        groups.setdefault(as_option(getattr(config, name)), []).append(config.preset)
    if len(groups) == 1 or name == "preset":
        return "" if getattr(presets[0], name) is None else f" [default: {next(iter(groups))}]"
    usual = max(groups, key=lambda value: len(groups[value]))
    if 2 * len(groups[usual]) > len(presets):
        del groups[usual]
        groups[usual] = ["others"]
    return " [" + "; ".join(f"{', '.join(names)}: {v}" for v, names in groups.items()) + "]"


def setting_options(
    parser: argparse.ArgumentParser, only: Sequence[str] = (), with_presets: bool = False
) -> None:
    presets = [TrainConfig.from_preset(name) for name in PRESETS]
    add = parser.add_argument
    for setting in fields(TrainConfig):
        name, rules = setting.name, setting.metadata
        if name in _HEADINGS:
            add = parser.add_argument_group(_HEADINGS[name]).add_argument
        if only and name not in only:
            continue
        limit = f"; at most {rules['most']:,}" if "most" in rules else ""
        values = _preset_values(name, presets) if with_presets else ""
        options = {"help": rules["help"] + limit + values}
        if rules["kind"] is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            choices = "|".join(PRESETS if name == "preset" else rules.get("choices", ()))
            options["metavar"] = choices or {int: "N", float: "X", str: "NAME"}[rules["kind"]]
        if rules.get("many") and name != "size":  # `--size 32 DATA` must leave DATA alone.
            options["nargs"] = "+"
        add(f"--{name.replace('_', '-')}", **options)
