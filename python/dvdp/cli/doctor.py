"""Says what is installed, checks every kernel, and tries training and sampling."""

import json
import math
import platform
from collections.abc import Iterator
from importlib import metadata
from itertools import chain
from typing import Any

import torch

import dvdp_kernels as dk
from dvdp.cli.trial import trial_checks
from dvdp.common.ranks import choose_device
from dvdp_kernels.self_check import Check, kernel_checks

_PACKAGES = ("dvdp-kernels", "torch", "triton", "numpy", "diffusers")


def doctor(as_json: bool = False, device: str | None = None) -> bool:
    """Prints a report. A kernel that this machine cannot use is no failure; a wrong one is."""
    place = choose_device(device)
    machine, outcomes = describe_machine(place), {}
    if not as_json:
        print("\n".join(_machine_lines(machine)), flush=True)
    for check in chain(kernel_checks(place), trial_checks(place)):
        outcomes[check.name] = outcome = _outcome(check)
        if not as_json:
            print(f"  {check.name:<28} {_verdict(outcome)}", flush=True)
    failed = [name for name, outcome in outcomes.items() if outcome["status"] == "failed"]
    if as_json:
        print(json.dumps({"healthy": not failed, "machine": machine, "checks": outcomes}, indent=1))
    else:
        print(f"FAILED: {'; '.join(failed)}" if failed else "all checks passed")
    return not failed


def describe_machine(device: torch.device) -> dict[str, Any]:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "packages": {
            name: metadata.version(name)
            for name in _PACKAGES
            if any(metadata.distributions(name=name))
        },
        "cuda": torch.version.cuda,
        "cpu_vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpus": [f"{gpu.name}, sm_{gpu.major}{gpu.minor}" for gpu in gpus],
        "device": str(device),
        "backend": dk.backend_for(device),
    }


def _machine_lines(machine: dict[str, Any]) -> Iterator[str]:
    yield "Python {python} on {system}, {threads} CPU threads with {cpu_vectors}".format(**machine)
    yield ", ".join(f"{name} {version}" for name, version in machine["packages"].items())
    yield from [f"cuda:{i} is {gpu}" for i, gpu in enumerate(machine["gpus"])] or ["no GPU"]
    yield "{device} tensors use the backend {backend}".format(**machine)


def _outcome(check: Check) -> dict[str, Any]:
    try:
        difference = check.run()
    except dk.BackendUnavailable as cause:
        return {"status": "unavailable", "reason": " ".join(str(cause).split())}
    except Exception as cause:  # The report must go on to the other checks.
        return {"status": "failed", "reason": " ".join(f"{type(cause).__name__}: {cause}".split())}
    if not math.isfinite(difference):
        return {"status": "failed", "reason": "the result is not finite"}
    status = "ok" if difference <= check.tolerance else "failed"
    return {"status": status, "difference": difference, "tolerance": check.tolerance}


def _verdict(outcome: dict[str, Any]) -> str:
    status = outcome["status"].replace("failed", "FAILED")
    if "reason" in outcome:
        return f"{status}: {outcome['reason']}"
    return f"{status}, difference {outcome['difference']:.1e} of at most {outcome['tolerance']:.0e}"
