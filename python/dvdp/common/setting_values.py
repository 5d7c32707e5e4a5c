"""A setting's value, from and to the text that people write."""

import math
import re
from collections.abc import Mapping
from os import PathLike
from typing import Any


def as_option(value: Any) -> str:
    """A setting's value, as it is written on the command line."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple | list):
        return " ".join(map(as_option, value)) or "none"
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def read_value(name: str, value: Any, rules: Mapping[str, Any]) -> Any:
    """`value` in its setting's type. Options arrive as text, and TOML and JSON give lists."""
    if name == "noise_schedule" and (not isinstance(value, str) or "," in value):
        rules = {"kind": float, "many": True}
    if not rules.get("many"):
        return _read_one(name, value, rules)
    if isinstance(value, str):
        separator = r"\s*,[\s,]*" if rules["kind"] is str else r"\s*[,x ][\s,]*"
        value = [] if value == "none" else re.split(separator, value.strip())
    value = value.tolist() if hasattr(value, "tolist") else value
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(_read_one(name, item, rules) for item in items)


def _read_one(name: str, value: Any, rules: Mapping[str, Any]) -> Any:
    kind = rules["kind"]
    if kind is str and isinstance(value, PathLike):
        value = str(value)
    if kind in (int, float):
        value = _read_number(name, value, kind)
    elif not isinstance(value, kind):
        expected = "true or false" if kind is bool else "text"
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    if "least" in rules and value < rules["least"]:
        raise ValueError(f"{name} must be at least {rules['least']}, got {value}")
    if value not in rules.get("choices", [value]):
        raise ValueError(f"{name} must be one of {', '.join(rules['choices'])}, got {value!r}")
    return value


def _read_number(name: str, value: Any, kind: type) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number) or (kind is int and number % 1):
        expected = "a whole number" if kind is int else "a number"
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    # Large seeds would lose digits as floats.
    return int(value) if kind is int and str(value).isdigit() else kind(number)
