"""Reads diffusers' configs: each field that changes the result is honoured, or refused."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from dvdp.diffusion.noise_schedules import BETA_RANGES
from dvdp.diffusion.process import Process
from dvdp.diffusion.schedule import TIMESTEPS, check_choice
from dvdp.runs.pretrained import diffusers_class

FORMAT = 2  # of a DVDPScheduler's config
BETA_SCHEDULES = {
    "linear": "linear",
    "scaled_linear": "scaled_linear",
    "squaredcos_cap_v2": "cosine",
}
_PREDICTION_TYPES = {
    "epsilon": "eps",
    "v_prediction": "v",
    "sample": "x0",
    "flow_prediction": "flow",
    "edm": "edm",
}
_EDM_FIELDS = ("sigma_min", "sigma_max", "sigma_data", "rho")
_STAGE_FIELDS = ("turning_points", "attenuation", "lambda_min", "noise_adaptation")
_TIME_FIELDS = ("time_distribution", "time_mean", "time_std")
_SCHEDULE_FIELDS = (
    *("noise_schedule", "beta_start", "beta_end", "rescale_betas_zero_snr", "shift"),
    *_EDM_FIELDS,
)

# A scheduler's other fields fall into the groups below. Each value is the one that we compute with.
_MODEL_FIELDS = {
    "num_train_timesteps": TIMESTEPS,
    "predict_epsilon": True,
    "timestep_type": "discrete",
    "invert_sigmas": False,
}
_SAMPLING_FIELDS = {
    "thresholding": False,
    "clip_sample_range": 1.0,
    "final_sigmas_type": "zero",
    "lambda_min_clipped": -float("inf"),
    "use_karras_sigmas": False,
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
    "use_lu_lambdas": False,
    "use_dynamic_shifting": False,
    "interpolation_type": "linear",
    "sigma_schedule": "karras",
    "stochastic_sampling": False,
    "shift_terminal": None,
}
# These describe a solver, which an explicit `sampler` replaces. Ours of that kind are `_SAMPLERS`.
_SAMPLERS = {"dpmsolver++": "dpm++", "sde-dpmsolver++": "dpm++sde"}
_SOLVER_FIELDS = {"solver_order": 2, "solver_type": "midpoint", "lower_order_final": True}
_OTHER_SOLVERS = (
    *("algorithm_type", "predictor_order", "corrector_order", "tau_func"),
    *("predict_x0", "disable_corrector", "solver_p", "skip_prk_steps", "use_flow_sigmas"),
)
# Without effect, given the values above. The last three are options for loading.
_INERT = (
    *("dynamic_thresholding_ratio", "sample_max_value", "flow_shift", "time_shift_type"),
    *("base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len"),
    *("euler_at_final", "tensor_format", "torch_dtype", "dtype", "variant"),
)
_OWN_FIELDS = (
    *(*_STAGE_FIELDS, *_SCHEDULE_FIELDS, *_TIME_FIELDS, "prediction_type"),
    *("sampler", "eta", "grid", "variance_type", "clip_sample", "sample_size"),
    *("timestep_spacing", "steps_offset", "set_alpha_to_one", "like_diffusers"),
)
# DDIMPipeline swaps any scheduler for one of its own, built from the same config, which would
# silently skip every turning point. It raises "<beta_schedule> is not implemented" on this name.
OWN_BETA_SCHEDULE = "DVDP (which needs DVDPScheduler, in DVDPPipeline or DDPMPipeline)"


def _differs(value: Any, needed: Any) -> bool:
    return value is not None if needed is None else value != needed


def _check_fields(
    fields: Mapping[str, Any], fixed: Mapping[str, Any], free: Collection[str]
) -> None:
    """A field must have its `fixed` value or be `free`. An unknown one might change anything."""
    for name, value in fields.items():
        if name in fixed and _differs(value, fixed[name]):
            raise ValueError(f"DVDP needs {name}={fixed[name]!r}; the config has {value!r:.40}")
        if name not in fixed and name not in free:
            raise ValueError(f"DVDP has nothing like the scheduler's {name}={value!r:.40}")


def _scheduler_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a scheduler, with its class's defaults for any left out."""
    fields = {name: value for name, value in config.items() if not name.startswith("_")}
    kind = config.get("_class_name")
    if kind not in (None, "DVDPScheduler"):
        stock = getattr(diffusers_class("schedulers"), kind, None)
        parameters = inspect.signature(stock).parameters.values() if stock else ()
        fields = {p.name: p.default for p in parameters if p.default is not p.empty} | fields
    if (version := fields.pop("dvdp_format", FORMAT)) not in range(1, FORMAT + 1):
        raise ValueError(f"the scheduler has dvdp_format={version!r}: upgrade DVDP to read it")
    if version == 1:
        fields["like_diffusers"] = False
    if "beta_schedule" in fields or not (kind or "_use_default_values" in config):
        return fields
    # Stable Audio's solver has EDM's fields, without an algorithm_type, and another clock.
    if "sigma_schedule" in fields and ("solver_order" in fields) == ("algorithm_type" in fields):
        return fields | {"noise_schedule": "edm"}
    if "shift" in fields:
        return fields | {"noise_schedule": "flow"}
    raise ValueError(
        f"{kind or 'this scheduler'} has no beta_schedule, and is not one of flow matching or EDM"
    )


def _in_our_terms(fields: Mapping[str, Any]) -> dict[str, Any]:
    """With a `noise_schedule`, and only those of the schedules' parameters that it has."""
    fields = dict(fields)
    name, table = fields.pop("beta_schedule", OWN_BETA_SCHEDULE), fields.pop("trained_betas", None)
    if fields.get("use_flow_sigmas"):
        fields |= {"noise_schedule": "flow", "shift": fields.get("flow_shift", 1.0)}
    elif table is not None:
        fields["noise_schedule"] = [*map(float, table)]
    elif name != OWN_BETA_SCHEDULE:
        check_choice("beta_schedule", name, BETA_SCHEDULES)
        fields["noise_schedule"] = BETA_SCHEDULES[name]
    if not fields.get("use_flow_sigmas"):
        fields.pop("use_flow_sigmas", None)
    kind = fields.setdefault("noise_schedule", "linear")
    own: tuple[str, ...] = ("rescale_betas_zero_snr",)
    if kind in ("flow", "edm"):
        own = ("shift",) if kind == "flow" else _EDM_FIELDS
    elif kind in tuple(BETA_RANGES):
        own = (*own, "beta_start", "beta_end")
    return {k: v for k, v in fields.items() if k in own or k not in _SCHEDULE_FIELDS[1:]}


def scheduler_options(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the `DVDPScheduler` that samples as `config`, with `overrides`, says."""
    fields = _scheduler_fields(config)
    if {"beta_schedule", "noise_schedule"} & fields.keys():
        fields.setdefault(
            "clip_sample", False
        )  # Another scheduler does not clip unless it says so.
    if "noise_schedule" in overrides:
        gone = ("beta_schedule", "trained_betas", "use_flow_sigmas", *_SCHEDULE_FIELDS)
        fields = {name: value for name, value in fields.items() if name not in gone}
    fields = _in_our_terms(fields | dict(overrides))
    fields |= {name: overrides[name] for name in _SCHEDULE_FIELDS if name in overrides}
    continuous = fields["noise_schedule"] in ("flow", "edm")
    fields.setdefault("turning_points", ())
    fields.setdefault("timestep_spacing", "leading")
    if continuous or overrides.get("turning_points") or "grid" in overrides:
        fields["timestep_spacing"] = overrides.get("timestep_spacing", "trailing")
    if fields.get("variance_type") is None:
        fields.pop("variance_type", None)

    solver = {
        name: fields.pop(name) for name in (*_SOLVER_FIELDS, *_OTHER_SOLVERS) if name in fields
    }
    _check_fields(fields, _MODEL_FIELDS | _SAMPLING_FIELDS, _OWN_FIELDS + _INERT)
    if solver and "sampler" not in fields:
        fields["sampler"] = _SAMPLERS.get(solver.pop("algorithm_type", ""))
        if fields["sampler"] is None or solver != _SOLVER_FIELDS:
            raise ValueError("DVDP does not have this scheduler's solver: choose one with sampler=")
    if continuous:
        fields.setdefault("sampler", "ddim")  # which is Euler's method
    return {name: fields[name] for name in _OWN_FIELDS if name in fields}


def _prediction_types(noise_schedule: Any) -> dict[str, str]:
    """diffusers calls EDM's own target epsilon, which leaves that name taken."""
    return _PREDICTION_TYPES | (
        {"epsilon": "edm", "noise": "eps"} if noise_schedule == "edm" else {}
    )


def process_of(options: Mapping[str, Any]) -> Process:
    """The process of a `DVDPScheduler` with these arguments. None stands for a default."""
    names = *_STAGE_FIELDS, *_SCHEDULE_FIELDS, *_TIME_FIELDS
    settings = {name: options[name] for name in names if options.get(name) is not None}
    settings["zero_terminal_snr"] = settings.pop("rescale_betas_zero_snr", False)
    kind = settings.get("noise_schedule", "linear")
    kind = kind if isinstance(kind, str) else "a table"
    for name, usual in zip(("beta_start", "beta_end"), BETA_RANGES.get(kind, ()), strict=False):
        if settings.get(name) == usual:
            del settings[name]
    if (prediction_type := options.get("prediction_type")) is not None:
        check_choice("prediction_type", prediction_type, _prediction_types(kind))
        settings["prediction"] = _prediction_types(kind)[prediction_type]
    settings.setdefault("turning_points", ())
    return Process(**settings)


def scheduler_config(process: Process) -> dict[str, Any]:
    """The arguments of the `DVDPScheduler` that samples as `process.sample` does."""
    kind = process.noise_schedule
    names = *_STAGE_FIELDS, *_TIME_FIELDS, "noise_schedule", "shift", *_EDM_FIELDS
    fields = {name: getattr(process, name) for name in names}
    start, end = BETA_RANGES.get(kind, (None, None))  # type: ignore[arg-type]
    types = _prediction_types(kind).items()
    fields |= {
        "prediction_type": next(theirs for theirs, ours in types if ours == process.prediction),
        "beta_start": process.beta_start or start,
        "beta_end": process.beta_end or end,
        "rescale_betas_zero_snr": process.zero_terminal_snr,
        "like_diffusers": False,
    }
    return {k: list(v) if isinstance(v, tuple) else v for k, v in _in_our_terms(fields).items()}


def stock_fields(process: Process) -> dict[str, Any]:
    """Stored beside a `DVDPScheduler`'s arguments, so that others can be made from its config."""
    kind, names = process.noise_schedule, {ours: name for name, ours in BETA_SCHEDULES.items()}
    plain = not (process.turning_points or process.schedule.base.continuous)
    return {
        "dvdp_format": FORMAT,
        "num_train_timesteps": TIMESTEPS,
        "beta_schedule": names.get(kind, "linear") if plain else OWN_BETA_SCHEDULE,  # type: ignore[arg-type]
        "trained_betas": list(kind) if plain and kind not in names else None,
        "thresholding": False,
        "clip_sample_range": 1.0,
    }


def process_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the `Process` that a scheduler's network was trained with."""
    fields = _in_our_terms(_scheduler_fields(config))
    sampling = (*_SAMPLING_FIELDS, *_SOLVER_FIELDS, *_OTHER_SOLVERS)
    _check_fields(fields, _MODEL_FIELDS, (*sampling, *_OWN_FIELDS, *_INERT))
    process = process_of(fields)
    names = ["prediction", "zero_terminal_snr", *_SCHEDULE_FIELDS]
    names += _STAGE_FIELDS if "turning_points" in fields else ("turning_points",)
    return {name: value for name, value in asdict(process).items() if name in names}


def with_known_betas(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """`config` itself, or with DDPM's betas for those that no `Process` has, as fine-tuning may."""
    name = config.get("beta_schedule", OWN_BETA_SCHEDULE)
    known = name in (*BETA_SCHEDULES, OWN_BETA_SCHEDULE) or config.get("trained_betas") is not None
    if known and config.get("num_train_timesteps", TIMESTEPS) == TIMESTEPS:
        return config
    start, end = BETA_RANGES["linear"]
    return {**config, **stock_fields(Process(())), "beta_start": start, "beta_end": end}


@dataclass(frozen=True)
class LatentScaling:
    """The process sees `(z - shift) * scale` of a VAE's latent `z`. Tensors are per channel."""

    shift: Tensor | float
    scale: Tensor | float

    @classmethod
    def of(cls, config: Mapping[str, Any], device: torch.device) -> "LatentScaling":
        names = "scaling_factor", "shift_factor", "latents_mean", "latents_std"
        scale, shift, mean, std = map(config.get, names)
        if not scale:
            raise ValueError(f"the VAE's config needs a scaling_factor, and has {scale}")
        if mean is None and std is None:
            return cls(shift or 0.0, scale)
        # diffusers' pipelines disagree on what the other cases mean.
        channels = config["latent_channels"]
        if shift or any(x is None or len(x) != channels for x in (mean, std)) or min(std) <= 0:  # type: ignore[arg-type]
            raise ValueError(
                f"the VAE's config needs {channels} values in both latents_mean and latents_std, "
                "the latter positive, and no shift_factor beside them; or none of the two"
            )
        mean, std = (torch.tensor(x, device=device).float().view(-1, 1, 1) for x in (mean, std))
        return cls(mean, scale / std)
