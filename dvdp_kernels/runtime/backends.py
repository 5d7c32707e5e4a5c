"""Which back end runs. A family of ops has a module for each, imported when first needed."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

BACKENDS = ("reference", "cpu", "cuda", "triton")
_FASTEST_FIRST = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

requested: str = os.environ.get("DVDP_BACKEND") or "auto"


class BackendUnavailable(RuntimeError):
    """A back end that was asked for by name cannot run."""


class NotBuilt(ImportError):
    """The installation left an extension out."""


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the ops on this back end, in all threads. "auto" is the automatic choice."""
    global requested
    if name != "auto":
        device_types(name)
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
    if device_type not in (device_types(requested) or (device_type,)):
        raise BackendUnavailable(f"back end {requested!r} cannot run on {device_type} tensors")
    return requested


def backend_status() -> dict[str, str | None]:
    """For each back end, None if it can run, else the reason why not."""
    return {n: str(o) if isinstance(o := _probe(n), Exception) else None for n in BACKENDS}


def device_types(name: str) -> tuple[str, ...]:
    """Those that a back end serves. The reference, which serves all, names none."""
    if name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}: choose auto, {', '.join(BACKENDS)}")
    if isinstance(outcome := _probe(name), Exception):
        raise BackendUnavailable(f"back end {name!r} cannot run: {outcome}") from outcome
    return outcome


def is_chosen(name: str) -> bool:
    """For a family with kernels on this back end alone, which leaves the rest to torch."""
    return (_fastest(name) if requested == "auto" else requested) == name


def module_for(family: str, device_type: str) -> Any:
    """The module that runs a family's ops on this device."""
    return _module_for(family, device_type, requested)


def load_extension(name: str, why_not_built: str = "install the package with pip") -> Any:
    if importlib.util.find_spec(f"dvdp_kernels.{name}") is None:
        raise NotBuilt(f"its extension was not built: {why_not_built}")
    return importlib.import_module(f"dvdp_kernels.{name}")


@functools.cache
def _module_for(family: str, device_type: str, _: str) -> Any:
    name = backend_for(device_type)
    if name == "cuda" and importlib.util.find_spec(f"{family}.cuda") is None:
        name = "reference" if backend_status()["triton"] else "triton"
    return importlib.import_module(f"{family}.{name}")


@functools.cache
def _probe(name: str) -> tuple[str, ...] | Exception:
    try:
        if name == "cpu":
            load_extension("_cpu")
        elif name == "cuda":
            extension = load_extension("_band_cuda", "nvcc was not found, or DVDP_CUDA was OFF")
            if torch.version.cuda is None:
                raise RuntimeError("its extension is built, but this torch has no CUDA support")
            if not torch.cuda.is_available():
                raise RuntimeError("its extension is built, but torch finds no GPU or driver")
            extension.probe()
        elif name == "triton":
            if importlib.import_module("triton").knobs.runtime.interpret:
                return ("cpu", "cuda")
            if not torch.cuda.is_available():
                raise RuntimeError("torch finds no GPU (TRITON_INTERPRET=1 runs Triton on the CPU)")
    except Exception as error:  # a broken driver or library can raise anything
        return error
    return tuple(kind for kind, names in _FASTEST_FIRST.items() if name in names)


@functools.cache
def _fastest(device_type: str) -> str:
    chosen, failures = "reference", {}
    for name in _FASTEST_FIRST.get(device_type, ()):
        if not isinstance(outcome := _probe(name), Exception):
            chosen = name
            break
        failures[name] = outcome
    # Triton in place of an extension that was never built is no surprise.
    if any(chosen == "reference" or not isinstance(e, NotBuilt) for e in failures.values()):
        reasons = "; ".join(f"{name}: {error}" for name, error in failures.items())
        warnings.warn(f"dvdp_kernels falls back to {chosen!r} ({reasons})", stacklevel=2)
    return chosen
