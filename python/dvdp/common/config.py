"""Every setting of a training run, and how options, TOML files and presets combine."""

import difflib
import math
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from dvdp.common.presets import preset_settings
from dvdp.common.setting_values import read_value

Part = TypeVar("Part")

DEFAULT_FEATURES = "facebook/dinov2-small"
MOST_AT_ONCE = 2**16  # images in a batch
MOST_IMAGES = 10**7  # that one command samples or scores
UNET_SETTINGS = ("width", "multipliers", "blocks", "attention_levels", "head_channels", "dropout")
# Models that a run uses and does not train. Each is a setting, and a folder of that name.
PARTS = ("vae", "text_encoder")
# Each choice, and the settings that mean something only beside it.
_PARAMETERS = {
    "noise_schedule": (
        *("beta_start", "beta_end", "zero_terminal_snr", "shift"),
        *("sigma_min", "sigma_max", "sigma_data", "rho"),
    ),
    "loss_weight": ("snr_gamma", "sigmoid_bias"),
    "time_distribution": ("time_mean", "time_std"),
}
_VAL_EVERY = 1000
# A number without a limit of its own must fit an int64 or a float32.
_MOST = {int: 2**63 - 1, float: 1e38}


def _setting(kind: type, default: Any, text: str, **rules: Any) -> Any:
    """Rules: `least`, `most`, `choices`, `many` (a list), `fixed` (a resume cannot change it),
    and `path` (it may name the user's files)."""
    return field(default=default, metadata={"kind": kind, "help": text, **rules})


def _fixed(kind: type, default: Any, text: str, **rules: Any) -> Any:
    return _setting(kind, default, text, fixed=True, **rules)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The settings of a run. Start from `TrainConfig.from_preset`, which knows the network.

    Stored runs that lack a setting get the default written here, so a new setting's default
    must keep the earlier behaviour.
    """

    preset: str = _fixed(str, "tiny", "the named settings to start from")

    size: tuple[int, ...] = _fixed(
        int, (32, 32), "image size: 32, or 32x48 (height x width)", many=True, least=1, most=16384
    )
    channels: int | None = _fixed(
        int, None, "1, 3 or 4 for image files (default 3)", least=1, most=4096
    )
    layout: str | None = _fixed(
        str, None, "axes of an array, where its shape is ambiguous", choices=("nhwc", "nchw")
    )
    value_range: tuple[float, ...] | None = _fixed(
        float, None, "the values that mean black and white (default: detected)", many=True
    )
    conditional: bool | None = _fixed(bool, None, "condition on classes (unset: if there are any)")
    split: str | None = _setting(
        str, None, "the split to train on: a subfolder, the shards named so, or a key of a dataset"
    )
    image_column: str | None = _fixed(str, None, "the column of images (unset: the usual names)")
    label_column: str | None = _fixed(str, None, "the column of classes (unset: the usual names)")
    caption_column: str | None = _fixed(str, None, "that of captions (unset: the usual names)")
    condition: tuple[str, ...] | None = _fixed(
        str,
        None,
        "columns or arrays to condition on, as NAME or ARGUMENT=NAME, or none "
        "(unset: those that the network names)",
        many=True,
    )
    text_encoder: str | None = _fixed(
        str, None, "condition on captions, through this transformers model or pipeline", path=True
    )
    crop: str = _setting(
        str, "center", "random takes patches at the images' own scale", choices=("center", "random")
    )
    resize: int | None = _setting(
        int, None, "scale each image's shorter side to this before cropping", least=1, most=16384
    )
    flip: bool = _setting(bool, False, "mirror half of the images")
    vae: str | None = _fixed(
        str,
        None,
        "train on the latents of this AutoencoderKL or VQModel: a folder, a hub name or a file",
        path=True,
    )
    latents: bool = _fixed(
        bool, False, "the data are latents: never scaled, resized or clipped; a vae only decodes"
    )

    turning_points: tuple[int, ...] = _fixed(
        int, (300, 600), "timesteps at which the sides halve, or none", many=True
    )
    prediction: str | None = _fixed(
        str, None, "what the network predicts: eps, v, x0, flow or edm (unset: by the schedule)"
    )
    attenuation: str = _fixed(str, "exp", "how detail fades: exp, linear or cosine")
    lambda_min: float = _fixed(float, 0.01, "the share of detail left at a turning point")
    noise_adaptation: bool = _fixed(bool, True, "double the noise added after each turning point")

    noise_schedule: str | tuple[float, ...] = _fixed(
        str, "linear", "linear, scaled_linear, cosine, flow, edm, or 1000 betas with commas"
    )
    beta_start: float | None = _fixed(float, None, "unset: 1e-4, or 0.00085 for scaled_linear")
    beta_end: float | None = _fixed(float, None, "unset: 0.02, or 0.012 for scaled_linear")
    zero_terminal_snr: bool = _fixed(bool, False, "rescale the betas to end in pure noise")
    shift: float = _fixed(float, 1.0, "flow: multiplies the noise-to-signal ratio")
    sigma_min: float = _fixed(float, 0.002, "edm: the least noise")
    sigma_max: float = _fixed(float, 80.0, "edm: the most noise")
    sigma_data: float = _fixed(float, 0.5, "edm: the data's standard deviation")
    rho: float = _fixed(float, 7.0, "edm: how much the times crowd at low noise")

    loss_weight: str = _fixed(str, "uniform", "uniform, min_snr or sigmoid")
    snr_gamma: float = _fixed(float, 5.0, "min_snr: the SNR above which the weight falls")
    sigmoid_bias: float = _fixed(float, 0.0, "sigmoid: the log SNR at which the weight is halved")
    time_distribution: str = _fixed(
        str, "uniform", "of training times in a stage: uniform, logit_normal or lognormal"
    )
    time_mean: float | None = _fixed(float, None, "unset: 0, or -1.2 for lognormal")
    time_std: float | None = _fixed(float, None, "unset: 1, or 1.2 for lognormal")

    pretrained: str | None = _fixed(
        str, None, "fine-tune this run, checkpoint, export, diffusers model or hub name", path=True
    )
    width: int = _fixed(int, 128, "channels of the UNet's first level", most=4096)
    multipliers: tuple[int, ...] = _fixed(
        int, (1,), "width multiplier of each level", many=True, most=64
    )
    blocks: int | tuple[int, ...] = _fixed(
        int, 2, "residual blocks per level, or for each level", many=True, most=64
    )
    attention_levels: tuple[int, ...] = _fixed(int, (), "levels with attention, or none", many=True)
    head_channels: int = _fixed(int, 64, "channels per attention head")
    dropout: float = _setting(float, 0.0, "dropout in the UNet's blocks")

    steps: int = _setting(int, 400_000, "the step at which training ends", least=1)
    max_minutes: float | None = _setting(float, None, "save and stop after this long", least=0)
    batch_size: int = _setting(
        int, 128, "images per step, over all ranks", least=1, most=MOST_AT_ONCE
    )
    accumulation: int = _setting(int, 1, "work through each batch in this many pieces", least=1)
    seed: int = _fixed(int, 0, "seed of the weights, the order of images and the noise", least=0)
    lr: float = _setting(float, 1e-4, "learning rate", least=0)
    warmup_steps: int = _setting(
        int, 1000, "steps over which the learning rate rises to lr", least=0
    )
    lr_decay: str | None = _setting(
        str, None, "lower the learning rate after the warm-up", choices=("linear", "cosine")
    )
    decay_steps: int | None = _setting(int, None, "the step at which the decay ends", least=1)
    final_lr: float = _setting(float, 0.0, "the learning rate that the decay ends at", least=0)
    betas: tuple[float, ...] = _setting(float, (0.9, 0.999), "AdamW's betas", many=True)
    weight_decay: float = _setting(float, 0.0, "AdamW's weight decay")
    clip_norm: float = _setting(float, 1.0, "largest gradient norm; 0 turns clipping off")
    ema_decay: float = _setting(float, 0.9999, "decay of the averaged weights, after warming up")
    label_dropout: float = _setting(float, 0.1, "share of conditioning hidden, for guidance")
    max_skipped: int = _setting(
        int, 50, "give up after this many non-finite steps in a row", least=1
    )

    device: str | None = _setting(str, None, "cpu, cuda or cuda:N (unset: a GPU if there is one)")
    precision: str | None = _setting(
        str, None, "arithmetic (unset: bf16 on a GPU, else fp32)", choices=("fp32", "bf16", "fp16")
    )
    activation_checkpointing: bool = _setting(bool, False, "recompute activations to save memory")
    compile: bool = _setting(bool, False, "run the network through torch.compile")
    graphs: bool | None = _setting(bool, None, "use CUDA graphs (unset: where known to be safe)")
    workers: int | None = _setting(
        int, None, "loader processes per rank (unset: by device)", least=0, most=256
    )
    cache_gb: float = _setting(
        float, 4.0, "keep resized images on disk if they fit in this", least=0
    )

    log_every: int = _setting(int, 100, "steps between log entries", least=1)
    tensorboard: bool = _setting(bool, True, "write TensorBoard events too")
    wandb: str | None = _setting(str, None, "log to this W&B project, or entity/project")
    preview_every: int = _setting(int, 5000, "steps between previews; 0 for none", least=0)
    preview_count: int = _setting(int, 16, "images per preview", least=1, most=1024)
    sampler: str = _setting(str, "ddim*", "sampler of previews, and the run's default")
    sample_steps: int = _setting(int, 100, "its number of steps", least=1, most=1000)
    checkpoint_every: int = _setting(int, 5000, "most steps between checkpoints", least=1)
    checkpoint_minutes: float = _setting(float, 30.0, "most minutes between checkpoints", least=0)
    keep_checkpoints: int = _setting(int, 3, "how many of the latest to keep", least=1)

    val_data: str | None = _setting(str, None, "held-out images, for a validation loss", path=True)
    val_split: str | None = _setting(str, None, "or their split, of val_data or else of the data")
    holdout: int = _fixed(int, 0, "or keep this many of the images out of training", least=0)
    val_every: int | None = _setting(
        int, None, f"steps between validations (unset: {_VAL_EVERY} with held-out images)", least=0
    )
    val_count: int = _setting(int, 256, "most held-out images to use", least=1, most=MOST_AT_ONCE)
    eval_every: int = _setting(int, 0, "steps between evaluations; 0 for none", least=0)
    eval_count: int = _setting(
        int, 2000, "samples, and reference images, in each", least=4, most=MOST_IMAGES
    )
    eval_features: str = _setting(str, DEFAULT_FEATURES, "as --features of dvdp eval", path=True)
    eval_data: str | None = _setting(
        str, None, "the reference images (unset: the training data)", path=True
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            says_none = str(value) == "none" and setting.name != "condition"  # There it is ().
            unset = setting.default is None and (value is None or says_none)
            value = None if unset else read_value(setting.name, value, setting.metadata)
            object.__setattr__(self, setting.name, value)
        if isinstance(self.blocks, tuple) and len(self.blocks) == 1:
            object.__setattr__(self, "blocks", self.blocks[0])
        if self.val_every is None and (self.val_data or self.val_split or self.holdout):
            object.__setattr__(self, "val_every", _VAL_EVERY)
        if len(self.size) == 1:
            object.__setattr__(self, "size", self.size * 2)
        if len(self.size) != 2:
            raise ValueError(f"size must be one side, or height and width, got {self.size}")
        bounds = self.value_range
        if bounds is not None and (len(bounds) != 2 or bounds[0] >= bounds[1]):
            raise ValueError(f"value_range must be a lower and a higher number, got {bounds}")
        # A horizon taken from `steps` would change the past of a run that is extended.
        if (self.lr_decay is None) != (self.decay_steps is None):
            raise ValueError("lr_decay and decay_steps (the step at which it ends) go together")
        if self.decay_steps is not None and self.decay_steps <= self.warmup_steps:
            raise ValueError(f"decay_steps must exceed warmup_steps ({self.warmup_steps})")

    @classmethod
    def from_preset(cls, preset: str = "tiny", **settings: Any) -> "TrainConfig":
        """A preset's settings, with any of them overridden."""
        check_names(settings)
        config = cls(preset=preset, **overridden(preset_settings(preset), settings))
        config._check_given(settings)
        return config

    def resumed_with(self, settings: Mapping[str, Any]) -> "TrainConfig":
        """These settings with overrides, refusing those that would spoil what is trained."""
        check_names(settings)
        changed = TrainConfig(**asdict(self) | dict(settings))
        for name, old in self.fixed_settings().items():
            if (new := getattr(changed, name)) != old:
                raise ValueError(
                    f"{name} cannot change on resuming: the run has {old!r}, not {new!r}"
                )
        changed._check_given([n for n in settings if getattr(changed, n) != getattr(self, n)])
        return changed

    def _check_given(self, names: Collection[str]) -> None:
        """Only what a user gives is held to these rules: a stored run must always open."""
        for setting in fields(self):
            rules, value = setting.metadata, getattr(self, setting.name)
            most = rules.get("most", _MOST.get(rules["kind"]))
            if setting.name in names and most and value is not None:
                for number in value if isinstance(value, tuple) else [value]:
                    if abs(number) > most:
                        raise ValueError(f"{setting.name} is limited to {most:,}, got {number}")
        if "final_lr" in names and self.final_lr and not self.lr_decay:
            raise ValueError("final_lr is where a decay ends: it needs lr_decay and decay_steps")
        if "val_count" in names and not self.val_every:
            raise ValueError("val_count needs val_every, val_data, val_split or holdout")

    def without_paths(self) -> "TrainConfig":
        """For others to see. A part keeps the name that it has in a run's folder."""
        paths: dict[str, Any] = {f.name: f.default for f in fields(self) if f.metadata.get("path")}
        paths |= {name: name for name in PARTS if getattr(self, name)}
        return replace(self, **paths)

    def fixed_settings(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.metadata.get("fixed")}

    def part(self, kind: type[Part], **values: Any) -> Part:
        """The dataclass `kind`, filled from `values` and the settings of the same names."""
        names = {setting.name for setting in fields(kind)}  # type: ignore[arg-type]
        return kind(**{name: v for name, v in asdict(self).items() if name in names} | values)

    def learning_rate(self, step: int) -> float:
        """The rate of update number `step`, counted from 1."""
        if step < self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.decay_steps is None:
            return self.lr
        done = min(1, (step - self.warmup_steps) / (self.decay_steps - self.warmup_steps))
        left = 1 - done if self.lr_decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.final_lr + (self.lr - self.final_lr) * left


def overridden(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` over `base`, less what in `base` went with a choice that is replaced."""
    old = {choice: str(base.get(choice, getattr(TrainConfig, choice))) for choice in _PARAMETERS}
    new = {choice: str(given.get(choice, old[choice])) for choice in _PARAMETERS}
    stale = [name for choice in old if new[choice] != old[choice] for name in _PARAMETERS[choice]]
    schedules = {old["noise_schedule"], new["noise_schedule"]}
    needs_another = given.get("zero_terminal_snr") and base.get("prediction") == "eps"
    if needs_another or (len(schedules) > 1 and schedules & {"flow", "edm"}):
        stale.append("prediction")
    return {name: value for name, value in base.items() if name not in stale} | dict(given)


def check_names(settings: Mapping[str, Any]) -> None:
    known = [setting.name for setting in fields(TrainConfig)]
    for name in settings:
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"unknown setting {name!r}{hint}")


def read_toml(path: str | PathLike[str]) -> dict[str, Any]:
    """The settings in a TOML file. Keys are the option names, with dashes or underscores."""
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        settings = {key.replace("-", "_"): value for key, value in table.items()}
        if len(settings) < len(table):
            raise ValueError("a setting appears twice, with dashes and with underscores")
        check_names(settings)
    except UnicodeError as error:
        raise ValueError(f"{path}: a TOML file must be saved as UTF-8") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return settings
