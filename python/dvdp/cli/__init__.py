"""The `dvdp` command. Each subcommand imports its own code, so that `--help` is immediate."""

import argparse
import atexit
import gc
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from dvdp.cli.settings import setting_options
from dvdp.common.config import DEFAULT_FEATURES, MOST_AT_ONCE, MOST_IMAGES
from dvdp.common.files import check_writable

_USER_ERRORS = (ValueError, TypeError, OSError, ImportError, FloatingPointError)
_DEVICE_HELP = "cpu, cuda or cuda:N (default: a GPU if there is one)"
_DATA_HELP = (
    "a folder, an image or TIFF stack, a .zip, .tar, .parquet, .npy or .npz file, "
    "or a quoted pattern of shards"
)
_MODEL_HELP = "a run, a checkpoint, an export or a diffusers pipeline, or its name on the Hub"
_PLAN_SETTINGS = (
    *("preset", "size", "channels", "layout", "value_range", "vae"),
    *("split", "image_column", "crop", "resize", "latents"),
    *("turning_points", "attenuation", "lambda_min", "noise_adaptation"),
    *("noise_schedule", "beta_start", "beta_end", "zero_terminal_snr", "shift"),
    *("sigma_min", "sigma_max", "sigma_data", "rho"),
    *("pretrained", "width", "multipliers", "blocks", "attention_levels", "head_channels"),
    *("device", "precision", "batch_size", "sampler", "sample_steps"),
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation in a script would break when an option is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _up_to(most: int) -> Callable[[str], int]:
    def positive(text: str) -> int:
        if not text.isdecimal() or not 0 < int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"expected a positive whole number up to {most:,}, got {text!r}"
            )
        return int(text)

    return positive


_IMAGE_COUNT, _CALL_COUNT = _up_to(MOST_IMAGES), _up_to(1000)


def _train_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA --out RUN [options]"
    add = parser.add_argument
    add("data", metavar="DATA", help=_DATA_HELP)
    add("--out", metavar="RUN", required=True, help="the folder of the run")
    add("--config", metavar="FILE", help="a TOML file of settings; options override it")
    add("--resume", action="store_true", help="continue the run, or start it if there is none")
    add("--new-data", action="store_true", help="let a resumed run go on with other images")
    setting_options(parser, with_presets=True)


def _train(options: dict[str, Any]) -> None:
    from dvdp.training.start import train

    train(**_joined(options))


def _joined(options: dict[str, Any]) -> dict[str, Any]:
    return {name: ",".join(v) if isinstance(v, list) else v for name, v in options.items()}


def _sample_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN [--out DIR] [options]"
    parser.add_argument("run", metavar="RUN", help=_MODEL_HELP)
    add = parser.add_argument_group("outputs (with none of them: --out samples)").add_argument
    add("--out", dest="folder", metavar="DIR", type=Path, help="a folder, for one file per image")
    add("--grid", metavar="FILE", type=Path, help="one picture of the images, or the first 256")
    add("--npz", metavar="FILE", type=Path, help="the images as arr_0, and labels as arr_1")
    add("--animation", metavar="FILE", type=Path, help="the stages, as .gif, .webp or .png")
    add(
        "--units",
        choices=("auto", "data", "8bit"),
        help="of --out and --npz (default: the data's own, if it is 16-bit or float)",
    )
    add("--overwrite", action="store_true", help="replace those files if they exist")
    add = parser.add_argument_group("images").add_argument
    add("--count", metavar="N", type=_IMAGE_COUNT, default=16, help="how many (default 16)")
    add("--first", metavar="I", type=int, default=0, help="the number of the first image")
    add(
        "--class",
        dest="labels",
        metavar="NAME",
        action="append",
        help="a class, by name or number; may be repeated (default: all in turn)",
    )
    _sampler_options(parser)


def _sampler_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling from a run").add_argument
    add("--seed", metavar="S", type=int, help="image i depends on this and i alone (default 0)")
    add("--guidance", metavar="X", type=float, help="classifier-free guidance; 1 is none")
    add("--guidance-interval", metavar="T", type=float, nargs=2, help="only at these timesteps")
    add("--prompt", metavar="TEXT", action="append", help="may be repeated; images take turns")
    add(
        "--condition",
        dest="conditions",
        metavar="NAME=FILE",
        action="append",
        help="an .npy file, an image or a folder of those, whose rows the images take in turn",
    )
    add("--negative-prompt", metavar="TEXT", help="what guidance steers away from")
    add(
        "--sampler",
        metavar="NAME",
        help="ddpm, ddim, ddim*, dpm++ or dpm++sde (default: the run's)",
    )
    add("--steps", metavar="N", type=_CALL_COUNT, help="network calls per image")
    add("--spacing", choices=("uniform", "quadratic"), help="of the steps in time")
    add("--eta", metavar="X", type=float, help="the share of fresh noise, for ddim")
    add("--no-clip", dest="clip", action="store_false", help="do not clip the predicted signal")
    add("--no-ema", dest="ema", action="store_false", help="use the raw weights")
    add = parser.add_argument_group("hardware").add_argument
    add("--batch-size", metavar="B", type=_up_to(MOST_AT_ONCE), help="images at once, per rank")
    add("--device", default=None, help=_DEVICE_HELP)
    add("--precision", choices=("fp32", "bf16", "fp16"), help="default: bf16 on a GPU, else fp32")


def _spacing_as_grid(options: dict[str, Any]) -> None:
    """The samplers' `grid` is `--spacing` here, since `--grid` is a picture."""
    if "spacing" in options:
        options["grid"] = options.pop("spacing")


def _sample(options: dict[str, Any]) -> None:
    from dvdp.cli.sample import Outputs, generate
    from dvdp.common.ranks import join_ranks
    from dvdp.runs.run import load_run
    from dvdp.runs.sample_limits import NOISE_STREAMS, check_count
    from dvdp.runs.sources import open_saved

    outputs = Outputs(**{f.name: options.pop(f.name) for f in fields(Outputs) if f.name in options})
    if not outputs.folder and not outputs.files:
        outputs = replace(outputs, folder=Path("samples"))
    first, count = options.pop("first"), options.pop("count")
    check_count("first", first, 0, NOISE_STREAMS - count)
    numbers = range(first, first + count)
    _spacing_as_grid(options)
    with join_ranks(options.pop("device")) as ranks:
        ranks.from_leader(lambda: outputs.check(numbers))
        # A run that is still training may save between one rank's look and another's.
        path = ranks.from_leader(lambda: open_saved(options["run"]).source)
        del options["run"]
        run = load_run(path, device=ranks.device, ema=options.pop("ema", True))
        generate(run, outputs, ranks, numbers, options.pop("batch_size", run.batch_size), **options)


def _editing_options(parser: argparse.ArgumentParser, out: str) -> Any:
    parser.usage = "%(prog)s RUN IMAGES... [--out DIR] [options]"
    add = parser.add_argument
    add("run", metavar="RUN", help=_MODEL_HELP)
    add("images", metavar="IMAGES", type=Path, nargs="+", help="image files, or folders of them")
    add("--out", metavar="DIR", type=Path, default=Path(out), help=f"default {out}")
    add("--overwrite", action="store_true", default=False, help="replace earlier results")
    add("--fit", action="store_true", default=False, help="scale and crop images of another size")
    add(
        "--class",
        dest="labels",
        metavar="NAME",
        action="append",
        help="the images' class; may be repeated, and they take turns (default: none)",
    )
    _sampler_options(parser)
    return add


def _edit_options(parser: argparse.ArgumentParser) -> None:
    add = _editing_options(parser, "edited")
    add("--strength", metavar="X", type=float, help="from 0 (no change) to 1 (default with a mask)")
    add(
        "--mask",
        metavar="FILE",
        type=Path,
        default=None,
        help="white or transparent where to paint; or a folder of masks, named as the images",
    )
    add("--invert-mask", action="store_true", default=False, help="paint the other pixels")
    add("--repeats", metavar="N", type=_CALL_COUNT, help="of each step, with a mask (default 5)")


def _upscale_options(parser: argparse.ArgumentParser) -> None:
    add = _editing_options(parser, "upscaled")
    add("--levels", metavar="N", type=int, default=None, help="doublings (default: by the size)")
    add("--repeats", metavar="N", type=_CALL_COUNT, help="of each step (default 1)")


def _editing_job(options: dict[str, Any]) -> Any:
    from dvdp.cli.edit import Job, image_files
    from dvdp.runs.run import load_run

    _spacing_as_grid(options)
    files = image_files(options.pop("images"))
    run = load_run(options.pop("run"), device=options.pop("device"), ema=options.pop("ema", True))
    return Job(run, files, *map(options.pop, ("out", "overwrite", "fit")))


def _edit(options: dict[str, Any]) -> None:
    if not options["mask"] and options["invert_mask"]:
        raise ValueError("--invert-mask needs --mask")
    if not options["mask"] and "strength" not in options:
        raise ValueError(
            "say how much to change with --strength, such as 0.5, or where with --mask"
        )
    _editing_job(options).edit(**options)


def _upscale(options: dict[str, Any]) -> None:
    _editing_job(options).upscale(**options)


def _eval_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SAMPLES REFERENCE [options]"
    add = parser.add_argument
    add("samples", metavar="SAMPLES", help=f"images like REFERENCE, or {_MODEL_HELP}")
    add(
        "reference",
        metavar="REFERENCE",
        help="images, in any form that dvdp train takes, or an .npz of mu and sigma",
    )
    add("--json", action="store_true", help="print one JSON object")
    add(
        "--features",
        metavar="NAME",
        help=f"a DINOv2 on the hub or in a folder (default {DEFAULT_FEATURES}); for FID, "
        "inception or a file of its weights; or none",
    )
    add(
        "--count",
        metavar="N",
        type=_IMAGE_COUNT,
        help="samples (default: all; from a run, as the reference, or 50,000 against statistics)",
    )
    add("--reference-count", metavar="N", type=_IMAGE_COUNT, help="reference images (default: all)")
    add = parser.add_argument_group("likelihood of a run").add_argument
    add("--bound", action="store_true", help="add the variational bound, in bits per dimension")
    add("--bound-count", metavar="N", type=_IMAGE_COUNT, help="on this many images (default 1000)")
    add("--bound-steps", metavar="N", type=_CALL_COUNT, help="network calls on each (default 100)")
    setting_options(parser, ("size", "channels", "layout", "value_range", "split", "image_column"))
    _sampler_options(parser)


def _eval(options: dict[str, Any]) -> None:
    from dvdp.cli.sample import read_conditions
    from dvdp.evaluation.scores import describe, evaluate
    from dvdp.runs.run import load_run

    as_json = options.pop("json", False)
    if options.get("features") == "none":
        options["features"] = None
    _spacing_as_grid(options)
    if conditions := options.pop("conditions", ()):
        ema = options.pop("ema", True)
        options["samples"] = run = load_run(options["samples"], device=options["device"], ema=ema)
        options |= read_conditions(run, conditions)
    scores = evaluate(**options)
    print(json.dumps(scores) if as_json else describe(scores))


def _plan_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA [options]"
    add = parser.add_argument
    add("data", metavar="DATA", help=_DATA_HELP)
    add("--config", metavar="FILE", help="a TOML file of training settings; options override it")
    add("--json", action="store_true", help="print one JSON object")
    add("--plot", metavar="FILE", type=Path, help="draw the plan too, as .png, .svg or .pdf")
    add("--overwrite", action="store_true", help="replace that file")
    add("--no-measure", dest="measure", action="store_false", help="do not time the network")
    setting_options(parser, _PLAN_SETTINGS, with_presets=True)


def _plan(options: dict[str, Any]) -> None:
    from dvdp.planning.advice import plan
    from dvdp.planning.report import check_plot, describe, save_plot

    as_json, plot, overwrite = (options.pop(name, None) for name in ("json", "plot", "overwrite"))
    if plot:
        check_plot(plot, overwrite)
        check_writable(plot.parent)
    result = plan(**_joined(options))
    print(json.dumps(result) if as_json else describe(result))
    if plot:
        save_plot(result, plot)


def _export_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="RUN", help=_MODEL_HELP)
    add("--out", metavar="PATH", required=True, help="a new folder, or a new file for the weights")
    add("--weights-only", action="store_true", help="write one file of the averaged weights")


def _export(options: dict[str, Any]) -> None:
    from dvdp.runs.run import export_saved

    export_saved(**options)
    what = "weights" if options.get("weights_only") else "pipeline"
    print(f"wrote the {what} to {options['out']}", file=sys.stderr)


def _demo_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, default=Path("runs/demo"), help="default runs/demo")
    add("--minutes", metavar="X", type=float, default=3.5, help="most time to train (default 3.5)")
    add("--steps", metavar="N", type=int, default=5000, help="most steps (default 5000)")
    add("--device", default=None, help=_DEVICE_HELP)


def _demo(options: dict[str, Any]) -> None:
    from dvdp.cli.demo import demo

    demo(**options)


def _doctor_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", dest="as_json", action="store_true", default=False, help="print one JSON object")
    add("--device", default=None, help=_DEVICE_HELP)


def _doctor(options: dict[str, Any]) -> int:
    from dvdp.cli.doctor import doctor

    return 0 if doctor(**options) else 1


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dvdp", description="Diffusion that changes resolution as it denoises.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, run, add_options, summary in (
        ("plan", _plan, _plan_options, "choose turning points for your images and network"),
        ("train", _train, _train_options, "train on your images; unset options follow the preset"),
        ("sample", _sample, _sample_options, "draw images from a run"),
        ("edit", _edit, _edit_options, "change your images, or paint over a masked part"),
        ("upscale", _upscale, _upscale_options, "add detail to small images"),
        ("eval", _eval, _eval_options, "score a run or its samples against real images"),
        ("export", _export, _export_options, "save a run as a diffusers pipeline, or as one file"),
        ("demo", _demo, _demo_options, "train on handwritten digits for a few minutes"),
        (
            "doctor",
            _doctor,
            _doctor_options,
            "check the kernels, training and sampling on this machine",
        ),
    ):
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        command.set_defaults(command=run)
        add_options(command)
    return parser


def _import_torch() -> None:
    """Collecting among torch's objects, as they are made and at exit, takes half a second."""
    gc.disable()
    import_module("torch")
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        if arguments is None:  # The process is ours.
            _import_torch()
        return options.pop("command")(options) or 0
    except KeyboardInterrupt:
        print("dvdp: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        message = _one_line(error)
        if message is None or os.environ.get("DVDP_TRACEBACK"):
            raise
        rank = f"rank {os.environ['RANK']}: " if "RANK" in os.environ else ""
        sys.stderr.write(f"dvdp: error: {rank}{message}\n")  # One write, so that ranks do not mix.
        return 1


def _one_line(error: Exception) -> str | None:
    """The message of an error that the user can mend. Any other keeps its traceback."""
    import torch

    from dvdp_kernels import BackendUnavailable

    message = " ".join(str(error).split())
    # torch's CPU allocator raises a plain RuntimeError.
    if (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or "can't allocate memory" in message
    ):
        return f"out of memory; lower --batch-size, or in training raise --accumulation: {message}"
    if "gloo" in message and "by peer" in message:
        return "another rank has stopped; the first error says why"
    return message if isinstance(error, (*_USER_ERRORS, BackendUnavailable)) else None
