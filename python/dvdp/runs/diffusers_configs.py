"""Reads diffusers' configs: each field that changes the result is honoured, or refused."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dvdp.diffusion.schedule import BETAS, TIMESTEPS, check_choice
from dvdp.runs.pretrained import diffusers_class

PREDICTION_TYPES = {"epsilon": "eps", "v_prediction": "v"}

# A scheduler's fields fall into the groups below. Each value is the one that we compute with.
BETA_FIELDS = {
    "num_train_timesteps": TIMESTEPS,
    "beta_schedule": "linear",
    "beta_start": BETAS[0],
    "beta_end": BETAS[1],
    "trained_betas": None,
    "rescale_betas_zero_snr": False,
}
_MODEL_FIELDS = {
    "dvdp_format": 1,
    "predict_epsilon": True,
    "use_flow_sigmas": False,
    "timestep_type": "discrete",
}
_SAMPLING_FIELDS = {
    "thresholding": False,
    "clip_sample_range": 1.0,
    "set_alpha_to_one": True,
    "final_sigmas_type": "zero",
    "lambda_min_clipped": -float("inf"),
    "use_karras_sigmas": False,
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
    "use_lu_lambdas": False,
    "use_dynamic_shifting": False,
    "interpolation_type": "linear",
    "sigma_min": None,
    "sigma_max": None,
    "shift_terminal": None,
}
# These describe a solver, which an explicit `sampler` replaces. Ours of that kind are `_SAMPLERS`.
_SAMPLERS = {"dpmsolver++": "dpm++", "sde-dpmsolver++": "dpm++sde"}
_SOLVER_FIELDS = {"solver_order": 2, "solver_type": "midpoint", "lower_order_final": True}
_OTHER_SOLVERS = (
    *("algorithm_type", "predictor_order", "corrector_order", "tau_func"),
    *("predict_x0", "disable_corrector", "solver_p", "skip_prk_steps"),
)
# Without effect, given the values above. The last three are options for loading.
_INERT = (
    *("dynamic_thresholding_ratio", "sample_max_value", "flow_shift", "time_shift_type"),
    *("euler_at_final", "tensor_format", "torch_dtype", "dtype", "variant"),
)
_OWN_FIELDS = (
    *("turning_points", "prediction_type", "attenuation", "lambda_min", "noise_adaptation"),
    *("sampler", "eta", "grid", "variance_type", "clip_sample", "sample_size"),
    *("timestep_spacing", "steps_offset"),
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
    """The fields of a scheduler of DDPM's family, with its class's defaults for any left out."""
    fields = {name: value for name, value in config.items() if not name.startswith("_")}
    kind = config.get("_class_name")
    if kind and (stock := getattr(diffusers_class("schedulers"), kind, None)):
        parameters = inspect.signature(stock).parameters.values()
        fields = {p.name: p.default for p in parameters if p.default is not p.empty} | fields
    if "beta_schedule" not in fields and (kind or "_use_default_values" in config):
        raise ValueError(
            f"{kind or 'this scheduler'} has no beta_schedule: DVDP has DDPM's kind of noise "
            "schedule, and none of flow matching, EDM or the like"
        )
    if fields.get("beta_schedule") == OWN_BETA_SCHEDULE:
        fields["beta_schedule"] = BETA_FIELDS["beta_schedule"]
    return fields


def scheduler_options(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the `DVDPScheduler` that samples as `config`, with `overrides`, says."""
    fields = _scheduler_fields(config)
    # Another scheduler has no turning points, and does not clip unless it says so.
    fields = {"turning_points": (), "timestep_spacing": "leading"} | fields
    if "beta_schedule" in fields:
        fields.setdefault("clip_sample", False)
    if overrides.get("turning_points") or "grid" in overrides:
        fields["timestep_spacing"] = "trailing"
    fields |= overrides
    if fields.get("variance_type") is None:
        fields.pop("variance_type", None)

    solver = {
        name: fields.pop(name) for name in (*_SOLVER_FIELDS, *_OTHER_SOLVERS) if name in fields
    }
    _check_fields(fields, BETA_FIELDS | _MODEL_FIELDS | _SAMPLING_FIELDS, _OWN_FIELDS + _INERT)
    if solver and "sampler" not in fields:
        fields["sampler"] = _SAMPLERS.get(solver.pop("algorithm_type", ""))
        if fields["sampler"] is None or solver != _SOLVER_FIELDS:
            raise ValueError("DVDP does not have this scheduler's solver: choose one with sampler=")
    return {name: fields[name] for name in _OWN_FIELDS if name in fields}


def training_settings(config: Mapping[str, Any]) -> tuple[str, bool]:
    """What the network of a scheduler predicts, and whether it was trained with our betas."""
    fields = _scheduler_fields(config)
    sampling = (*_SAMPLING_FIELDS, *_SOLVER_FIELDS, *_OTHER_SOLVERS)
    _check_fields(fields, _MODEL_FIELDS, (*BETA_FIELDS, *sampling, *_OWN_FIELDS, *_INERT))
    prediction_type = fields.get("prediction_type", "epsilon")
    check_choice("prediction_type", prediction_type, PREDICTION_TYPES)
    other = any(_differs(fields.get(name, value), value) for name, value in BETA_FIELDS.items())
    return PREDICTION_TYPES[prediction_type], not other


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
