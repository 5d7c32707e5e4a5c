"""Which back end runs. Each is a module, imported when first needed, that has

- `DEVICES`: the device types that it serves, or None for all;
- `prepare(form, tensors, gains)`: a runner for all operands with these ones' metadata.

Importing the module raises the reason why it cannot run.
"""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch

BACKENDS = ("reference", "cpu", "cuda", "triton")
_FASTEST_FIRST = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

requested: str = os.environ.get("DVDP_BACKEND") or "auto"


class BackendUnavailable(RuntimeError):
    """A back end that was asked for by name cannot run."""


class NotBuilt(ImportError):
    """The installation left an optional extension out."""


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the ops on this back end, in all threads. "auto" is the automatic choice."""
    global requested
    if name != "auto":
        load(name)
    previous, requested = requested, name
    try:
        yield
    finally:
        requested = previous


def backend_for(device: torch.device | str) -> str:
    """The name of the back end that runs the ops on this device."""
    device_type = torch.device(device).type
    if requested == "auto":
        return _fastest(device_type)
    devices = load(requested).DEVICES
    if devices is not None and device_type not in devices:
        raise BackendUnavailable(f"back end {requested!r} cannot run on {device_type} tensors")
    return requested


def backend_status() -> dict[str, str | None]:
    """For each back end, None if it can run, else the reason why not."""
    outcomes = {name: _import(name) for name in BACKENDS}
    return {name: str(o) if isinstance(o, Exception) else None for name, o in outcomes.items()}


def load(name: str) -> ModuleType:
    if name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}: choose auto, {', '.join(BACKENDS)}")
    outcome = _import(name)
    if isinstance(outcome, Exception):
        raise BackendUnavailable(f"back end {name!r} cannot run: {outcome}") from outcome
    return outcome


def load_for(device: torch.device) -> ModuleType:
    return load(backend_for(device))


def load_op(package: str, device_type: str) -> ModuleType:
    """The back end of an op that has a package of its own, with a module for each."""
    return _load_op(package, device_type, requested)


@functools.cache
def _load_op(package: str, device_type: str, asked_for: str) -> ModuleType:
    name = backend_for(device_type)
    if name == "cuda":
        # These ops' GPU kernels are written in Triton alone.
        name = "reference" if backend_status()["triton"] else "triton"
    try:
        return importlib.import_module(f"{package}.{name}")
    except ImportError as error:
        if asked_for != "auto":
            raise BackendUnavailable(f"back end {name!r} cannot run: {error}") from error
        warnings.warn(f"{package} falls back to 'reference' ({error})", stacklevel=2)
        return importlib.import_module(f"{package}.reference")


@functools.cache
def _import(name: str) -> ModuleType | Exception:
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except Exception as error:  # a broken driver or library can raise anything
        return error


@functools.cache
def _fastest(device_type: str) -> str:
    chosen, failures = "reference", {}
    for name in _FASTEST_FIRST.get(device_type, ()):
        outcome = _import(name)
        if not isinstance(outcome, Exception):
            chosen = name
            break
        failures[name] = outcome
    # Triton in place of an extension that was never built is no surprise.
    if any(chosen == "reference" or not isinstance(e, NotBuilt) for e in failures.values()):
        reasons = "; ".join(f"{name}: {error}" for name, error in failures.items())
        warnings.warn(f"dvdp_kernels falls back to {chosen!r} ({reasons})", stacklevel=2)
    return chosen
