"""Diffusion models that change resolution as they denoise.

Names load on first use, so that `dvdp --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dvdp.common.config import TrainConfig as TrainConfig
    from dvdp.diffusion.guidance import Guided as Guided
    from dvdp.diffusion.likelihood import variational_bound as variational_bound
    from dvdp.diffusion.loop import SamplingState as SamplingState
    from dvdp.diffusion.loop import watcher as watcher
    from dvdp.diffusion.process import Process as Process
    from dvdp.diffusion.solvers import SAMPLERS as SAMPLERS
    from dvdp.evaluation.scores import evaluate as evaluate
    from dvdp.fusion import fuse as fuse
    from dvdp.fusion import fusion_report as fusion_report
    from dvdp.fusion import unfuse as unfuse
    from dvdp.runs.run import Run as Run
    from dvdp.runs.run import load_run as load_run
    from dvdp.training.start import train as train
    from dvdp.training.step import StepConfig as StepConfig
    from dvdp.training.step import TrainStep as TrainStep
    from dvdp.unet.config import UNetConfig as UNetConfig
    from dvdp.unet.network import UNet as UNet

_MODULE_OF = {
    "Guided": "diffusion.guidance",
    "Process": "diffusion.process",
    "Run": "runs.run",
    "SAMPLERS": "diffusion.solvers",
    "SamplingState": "diffusion.loop",
    "StepConfig": "training.step",
    "TrainStep": "training.step",
    "TrainConfig": "common.config",
    "UNet": "unet.network",
    "UNetConfig": "unet.config",
    "evaluate": "evaluation.scores",
    "fuse": "fusion",
    "fusion_report": "fusion",
    "load_run": "runs.run",
    "train": "training.start",
    "unfuse": "fusion",
    "variational_bound": "diffusion.likelihood",
    "watcher": "diffusion.loop",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one that these provide
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULE_OF})
