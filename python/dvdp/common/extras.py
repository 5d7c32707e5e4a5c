"""Imports what the base install lacks, or says how to get it."""

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{error}: install dvdp-kernels[{extra}]") from error
