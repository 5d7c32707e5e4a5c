"""One optimiser step for any network, without a host read."""

import inspect
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dvdp.common import cuda_graphs
from dvdp.common.hardware import PRECISIONS
from dvdp.diffusion.conditioning import Unconditional, drop_conditioning, zeros_for
from dvdp.diffusion.denoiser import FastPath, Model, fast_path_of, graph_key_of, reduction_of
from dvdp.diffusion.process import Process
from dvdp.diffusion.provenance import training_of
from dvdp.diffusion.wrappers import Prepared
from dvdp.training.flat_adamw import FlatAdamW
from dvdp.training.gradients import Exchange, differentiate
from dvdp_kernels.runtime import has_gradient_hooks

Conditioning = Mapping[str, Tensor]

_LOSS_OPTIONS = inspect.signature(Process.loss).parameters.keys() - {"conditioning"}
_FIRST_LOSS_SCALE = 2.0**16
_LOSS_SCALE_PATIENCE = 2000
# Such a gradient is worth a launch of its own, to free its memory as soon as it is made.
_LARGE_MATRIX = 2**19


@dataclass(frozen=True)
class StepConfig:
    """How `TrainStep` turns a batch into an update."""

    precision: str = "fp32"
    accumulation: int = 1  # the batch is worked through in this many pieces
    clip_norm: float = 1.0  # 0 turns clipping off
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    ema_decay: float = 0.9999
    label_dropout: float = 0.1
    compile: bool = False
    graphs: bool | None = None  # None: CUDA graphs for networks known to be safe to capture

    def __post_init__(self) -> None:
        object.__setattr__(self, "betas", tuple(self.betas))
        if self.precision not in PRECISIONS:
            raise ValueError(
                f"unknown precision {self.precision!r}; choose from {', '.join(PRECISIONS)}"
            )
        if not isinstance(self.accumulation, int) or self.accumulation < 1:
            raise ValueError(f"accumulation must be a positive integer, got {self.accumulation!r}")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be two numbers in [0, 1), got {self.betas}")
        for name in ("clip_norm", "weight_decay"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name} must not be negative, got {getattr(self, name)}")
        for name in ("ema_decay", "label_dropout"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be in [0, 1], got {getattr(self, name)}")


class TrainStep:
    """Loss, gradients, AdamW and EMA for `model`, which must be float32 and on its device.

    The trainable parameters become views of one flat buffer, so that the update takes few
    kernels; a fast path may change their strides. Under `torch.distributed`, pass the bare
    model: all ranks start from the first one's weights, and average their gradients and losses.
    `unconditional` says what replaces conditioning that is dropped, where zeros will not do.
    """

    def __init__(
        self,
        model: nn.Module,
        process: Process,
        config: StepConfig | None = None,
        unconditional: Unconditional | None = None,
    ) -> None:
        self.model, self.process, self.config = model, process, config or StepConfig()
        self._parameters = _trainable(model)
        self._adopted = training_of(model).process is process
        self.device = next(iter(self._parameters.values())).device
        self._unconditional = self._moved(dict(unconditional or {}))
        distributed = dist.is_available() and dist.is_initialized()
        config = self.config
        path = None if any(map(has_gradient_hooks, model.parameters())) else fast_path_of(model)
        if path:
            path.lay_out()
        self._fast = path is not None
        path = None if config.compile else path
        dtype = PRECISIONS[config.precision] if path else torch.float32
        # Backward gives the matrices' gradients in half precision; only a sum of them needs more.
        summed = config.accumulation > 1 or distributed
        self._optimizer = FlatAdamW(self._parameters, torch.float32 if summed else dtype)
        weights = self._optimizer.weights
        self._exchange: Exchange | None = None
        if distributed:
            places = [*self._optimizer.gradients.values()]
            self._exchange = Exchange(self._optimizer.gradient_buffers[0], places)
            frozen = [p.detach() for p in model.parameters() if not p.requires_grad]
            for tensor in (weights, *frozen, *model.buffers()):
                shared = tensor.contiguous()
                dist.broadcast(shared, 0)
                tensor.copy_(shared)
            self._optimizer.ema.copy_(weights)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=self.device)
        self._loss_scale = weights.new_full((), _FIRST_LOSS_SCALE)

        self._network: Model = torch.compile(model, dynamic=False) if config.compile else model
        self._leaves: dict[str, Tensor] = dict(self._parameters)
        self._half: Tensor | None = None
        if path:
            self._use_fast_path(path, dtype)
        self._may_capture = config.graphs is not False and cuda_graphs.available(self.device)
        self._graph_key: Any = None
        self._graphs: tuple[cuda_graphs.Graphs, ...] = ()
        self._lr = weights.new_zeros((), dtype=torch.float64)  # where graphs read it
        self._slots = [
            (layer, name)
            for layer in model.modules()
            for name, _ in layer.named_parameters(recurse=False)
        ]
        self._as_made = self._parameter_states()

    def _use_fast_path(self, path: FastPath, dtype: torch.dtype) -> None:
        """In half precision the matrices are read from one buffer, which one kernel fills.

        Where their gradients stay in half precision, each takes the place of its matrix. Kernels
        that read the float32 matrices use the buffer for the gradients alone.
        """
        optimizer, buffer = self._optimizer, self._optimizer.gradient_buffers[0]
        shared, places = buffer.dtype == dtype, {}
        half = buffer if shared else buffer.new_empty(optimizer.matrix_count, dtype=dtype)
        direct = path.reads_float32(dtype)
        for name, view in optimizer.views(half).items():
            if dtype == torch.float32:
                if direct and self.config.accumulation == 1:
                    places[self._leaves[name]] = view
            elif direct:
                self._leaves[name] = leaf = self._parameters[name].detach().requires_grad_()
                leaf.grad_dtype, places[leaf] = None, view
            else:
                self._half, self._leaves[name] = half, view.data.requires_grad_()
                if shared and view.numel() >= _LARGE_MATRIX:
                    self._leaves[name].register_hook(view.copy_)
        stand_ins: dict[Tensor, Tensor] = {p: self._leaves[n] for n, p in self._parameters.items()}
        self._network = path.for_training(dtype, stand_ins, places)

    def _parameter_states(self) -> list[Any]:
        found = (getattr(layer, name, None) for layer, name in self._slots)
        return [
            p is not None
            and (id(p), p.requires_grad and p.data_ptr(), self._fast and has_gradient_hooks(p))
            for p in found
        ]

    def __call__(
        self, images: Tensor, labels: Tensor | Conditioning | None, stage: int, lr: float
    ) -> tuple[Tensor, Tensor]:
        """Takes one step. Returns the loss, and whether a non-finite gradient was skipped.

        `images` are uint8, or floats in [-1, 1], on any device. `labels` may be a dict of any
        tensors with a row for each image, which the model gets as keywords. Randomness comes
        from torch's default generators.
        """
        given = labels if isinstance(labels, Mapping) else {"labels": labels}
        conditioning = {name: value for name, value in given.items() if value is not None}
        self._check(images, conditioning, lr)
        stage = operator.index(stage)  # A tensor would become a graph's input.
        if not self._adopted:
            self.process.adopt(self.model, images)
            self._adopted = True
        if not self.model.training:
            self.model.train()
        if not (graphs := self._current_graphs()):
            images, conditioning = self._moved((images, conditioning))
            loss = self._backward(images, conditioning, stage, in_graph=False)
            if self._exchange:
                self._exchange.finish(loss, in_graph=False)
            return loss, self._update(lr)
        self._lr.fill_(lr)
        arguments, size = (images, conditioning, stage), images.numel() >> 2 * stage
        if not self._exchange:
            loss, skipped = graphs[0](self._whole_step, arguments, size)
            return loss.clone(), skipped.clone()
        loss = graphs[0](self._backward, arguments, size).clone()
        self._exchange.finish(loss, in_graph=True)
        return loss, graphs[1](partial(self._update, self._lr), ()).clone()

    def _moved(self, tree: Any) -> Any:
        return cuda_graphs.map_leaves(
            lambda x: x.to(self.device, non_blocking=True) if isinstance(x, Tensor) else x, tree
        )

    def _current_graphs(self) -> tuple[cuda_graphs.Graphs, ...]:
        """Those of the step, and of an update that must wait for other ranks; or none."""
        if self._may_capture:
            key = None if self._fast else graph_key_of(self.model)
            if (self.config, key) != self._graph_key:
                wanted = self._fast or self.config.graphs or key is not None
                self._graphs = tuple(cuda_graphs.Graphs(self.device) for _ in range(2 * wanted))
                self._graph_key = self.config, key
        return self._graphs

    def _whole_step(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self._backward(*arguments), self._update(self._lr)

    def _check(self, images: Tensor, conditioning: Conditioning, lr: float) -> None:
        self.process.check_shape(images.shape, reduction_of(self.model))
        if not len(images):
            raise ValueError("images is an empty batch")
        for name, value in conditioning.items():
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
            if value.shape[:1] != images.shape[:1]:
                raise ValueError(
                    f"{len(images)} images came with {name} of shape {tuple(value.shape)}"
                )
            if name in _LOSS_OPTIONS:
                raise ValueError(f"{name} is an option of Process.loss: rename that conditioning")
        if not 0 <= lr < float("inf"):
            raise ValueError(f"lr must be finite and not negative, got {lr}")
        if self._parameter_states() != self._as_made:
            raise ValueError(
                "a parameter was moved or cast, replaced, frozen or hooked after this TrainStep "
                "was made: make another, and give it this one's state_dict"
            )
        if self._fast and fast_path_of(self.model) is None:
            raise ValueError("a layer was hooked or changed after this TrainStep was made")

    @torch.enable_grad()
    def _backward(
        self, images: Tensor, conditioning: dict[str, Tensor], stage: int, in_graph: bool = True
    ) -> Tensor:
        """Fills the gradient, and returns the loss: this rank's share of each."""
        config, leaves = self.config, [*self._leaves.values()]
        if self._half is not None:
            self._half.copy_(self._optimizer.weights[: len(self._half)])
        zeros = zeros_for({name: x for name, x in conditioning.items() if name != "labels"})
        conditioning = drop_conditioning(
            self.model, conditioning, len(images), config.label_dropout, zeros | self._unconditional
        )
        count = len(images) * (dist.get_world_size() if self._exchange else 1)
        dtype, start, losses = PRECISIONS[config.precision], 0, []
        for piece in images.tensor_split(min(config.accumulation, len(images))):
            end = start + len(piece)
            extra = {name: rows[start:end] for name, rows in conditioning.items()}
            if piece.dtype == torch.uint8:
                piece = piece.float().div_(127.5).sub_(1)
            with torch.autocast(self.device.type, dtype, dtype != torch.float32, False):
                loss = self.process.loss(Prepared(self._network), piece, stage=stage, **extra)  # type: ignore[arg-type]
            loss = loss * (len(piece) / count)
            scaled = loss * self._loss_scale if config.precision == "fp16" else loss
            if self._exchange and end == len(images):
                self._exchange.differentiate(scaled, leaves, start > 0, in_graph)
            else:
                differentiate(scaled, leaves, self._optimizer.gradients.values(), start > 0)
            losses.append(loss.detach())
            start = end
        return sum(losses[1:], losses[0])

    def _update(self, lr: float | Tensor) -> Tensor:
        config = self.config
        scale = self._loss_scale if config.precision == "fp16" else None
        skipped = self._optimizer.update(
            lr, config.betas, config.weight_decay, config.clip_norm, config.ema_decay, scale
        )
        if scale is not None:
            good = self._good_steps.add_(1).mul_(~skipped).remainder_(_LOSS_SCALE_PATIENCE)
            moved = scale * torch.where(skipped, 0.5, 2.0)
            scale.copy_(torch.where((good == 0) & moved.isfinite(), moved, scale))
        return skipped

    def _state(self) -> dict[str, Tensor]:
        state = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        scaling = {"good_steps": self._good_steps, "loss_scale": self._loss_scale}
        return state | self._optimizer.state() | scaling

    def state_dict(self) -> dict[str, Tensor]:
        """All that a resumed run needs, as contiguous copies on the CPU."""
        return {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self._state().items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        own = self._state()
        if differing := sorted(own.keys() ^ state.keys()):
            where = "lacks" if differing[0] in own else "has an unexpected"
            raise ValueError(f"the state does not fit this model: it {where} {differing[0]!r}")
        for name, value in own.items():
            if state[name].shape != value.shape:
                raise ValueError(
                    f"the state does not fit this model: {name!r} has shape "
                    f"{tuple(state[name].shape)}, not {tuple(value.shape)}"
                )
        for name, value in own.items():
            value.copy_(state[name])

    def ema_state_dict(self) -> dict[str, Tensor]:
        """A copy of the model's state with the averaged weights, on the model's device."""
        views = self._optimizer.views(self._optimizer.ema)
        averages = {self._parameters[name]: view for name, view in views.items()}
        return {
            name: averages.get(value, value).detach().clone(memory_format=torch.contiguous_format)
            for name, value in self.model.state_dict(keep_vars=True).items()
        }


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not parameters:
        raise ValueError("the model has no trainable parameters")
    if len({p.device for p in parameters.values()}) > 1:
        raise ValueError("the model's trainable parameters must be on one device")
    for name, parameter in parameters.items():
        if parameter.dtype != torch.float32:
            raise TypeError(
                f"{name} is {parameter.dtype}: keep the model in float32, and set `precision`"
            )
    return parameters
