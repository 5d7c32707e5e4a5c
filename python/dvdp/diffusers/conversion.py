"""From a run of `dvdp train` to a saved diffusers pipeline."""

from os import PathLike
from pathlib import Path

from dvdp.diffusers.pipeline import DVDPPipeline
from dvdp.runs.run import Run, export_saved


def export(run: Run | str | PathLike[str], out: str | PathLike[str]) -> DVDPPipeline:
    """Save a run, or the EMA weights in its folder, to `out`, which must be new or empty."""
    run.export(out) if isinstance(run, Run) else export_saved(run, out)
    pipeline = DVDPPipeline.from_pretrained(Path(out).expanduser())
    return pipeline.to(run.device) if isinstance(run, Run) else pipeline
