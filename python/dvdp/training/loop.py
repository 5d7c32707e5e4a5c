"""The training loop: when to step, log, save, preview and stop."""

import copy
import time
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import nn

from dvdp.common.hardware import choose_precision
from dvdp.common.progress import progress_bar, say
from dvdp.common.ranks import Ranks
from dvdp.data.image_output import to_bytes, to_grid
from dvdp.data.images import Batch
from dvdp.diffusion.loop import SamplingState, watcher
from dvdp.diffusion.process import Process
from dvdp.fusion import fuse
from dvdp.runs.checkpoints import (
    Checkpoint,
    Description,
    prune_checkpoints,
    save_checkpoint,
    way_back,
)
from dvdp.runs.folder import RunFolder
from dvdp.runs.networks import checkpoint_activations
from dvdp.runs.run import Run
from dvdp.training.batches import Stream, load_batches, seed_torch, stage_of_step
from dvdp.training.data import Prepared
from dvdp.training.divergence import LossWatch
from dvdp.training.log import Tally, TrainingLog
from dvdp.training.signals import deferred_signals
from dvdp.training.step import StepConfig, TrainStep
from dvdp.training.validation import validation_losses

# A run that ends on this many skipped steps has diverged, though `max_skipped` was not reached.
_FINAL_STREAK = 3
# A short trial of a large preset should not end in an hour of sampling.
_LAST_PREVIEW_SECONDS = 60
# These end a preview or a measurement, and training goes on.
_NOT_FATAL = (FloatingPointError, InterruptedError, torch.OutOfMemoryError)


def _yield_to_signals(signals: list[int]) -> None:
    if signals:
        raise InterruptedError("stopping")


class TrainingLoop:
    def __init__(
        self,
        folder: RunFolder,
        description: Description,
        model: nn.Module,
        data: Prepared,
        ranks: Ranks,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.folder, self.description, self.data, self.ranks = folder, description, data, ranks
        self.config = config = description.config
        self.sample_options: dict[str, Any] = dict(data.previews)
        self.process = config.part(Process)
        self.precision = choose_precision(config.precision, ranks.device)
        self.spare_model = copy.deepcopy(model).cpu()  # takes the averaged weights
        if description.network["kind"] == "diffusers":
            fuse(self.spare_model)
        if config.activation_checkpointing:
            checkpoint_activations(model)
        step_config = config.part(StepConfig, precision=self.precision)
        self.process.adopt(model)  # The readers have checked the range, by the rules of this run.
        self.train_step = TrainStep(model.to(ranks.device), self.process, step_config, data.null)
        if checkpoint:
            self.train_step.load_state_dict(checkpoint.tensors())
        self.step = self.first_step = self.saved_step = checkpoint.step if checkpoint else 0
        watched = checkpoint.loss_watch if checkpoint else None
        self.watch = LossWatch(self.process.stages, self.step, watched)
        self.tally = Tally(self.process.stages, self._observe)
        self.log: TrainingLog | None = None
        self.saved_time = self.start_time = time.monotonic()

    def run(self) -> int:
        """Trains to the end, or up to a signal, whose number it returns after saving."""
        config, ranks, images = self.config, self.ranks, self.data.images
        with ExitStack() as stack:
            signals = stack.enter_context(deferred_signals())
            steps = range(self.step, config.steps)
            batches = stack.enter_context(closing(load_batches(images, config, ranks, steps)))
            bar = stack.enter_context(
                progress_bar("training", total=config.steps, initial=self.step, unit="step")
            )
            while True:
                try:
                    batch = next(batches)
                except Exception:
                    # The weights are sound; it is the data that failed.
                    self.tally.settle()
                    if ranks.leads and self.step > self.saved_step and not self.tally.streak:
                        self._write_checkpoint(last=True)
                    raise
                self._step(batch)
                if ranks.leads and not self.log:
                    stack.callback(self._begin_writing().close)
                bar.update()
                stop_signal, out_of_time, save_due = self._vote(signals)
                last = bool(stop_signal or out_of_time or self.step == config.steps)
                if last or self.step % config.log_every == 0:
                    row = self._log()
                    bar.set_postfix(loss=row.get("loss"), refresh=False)
                    self._check_divergence(last)
                    if ranks.leads and self.saved_step > self.first_step:
                        self._prune(last=False)
                if last or save_due:
                    self._save(last)
                if self.step == config.steps and self.watch.risen:
                    self._give_up(f"the loss has stayed high since step {self.watch.good_step}")
                every = config.preview_every
                if every and not stop_signal and (last or self.step % every == 0):
                    ranks.from_leader(lambda: self._preview(signals))
                for every, measure in (
                    (config.val_every or 0, self._validate),
                    (config.eval_every, self._evaluate),
                ):
                    due = every and (self.step == steps.stop or self.step % every == 0)
                    if due and not stop_signal:
                        with self.tally.paused():
                            ranks.from_leader(partial(measure, signals))
                if last:
                    return stop_signal

    def _begin_writing(self) -> TrainingLog:
        """A resumed run's files change only once a step has shown that its settings work."""
        self.folder.write_description(self.description)
        self.folder.mark_saved(self.first_step > 0)
        self.log = TrainingLog(self.folder, self.first_step, self.config)
        return self.log

    def _step(self, batch: Batch) -> None:
        seed, on_gpu = self.config.seed, self.ranks.device.type == "cuda"
        stage = stage_of_step(seed, self.step, self.process.stages)
        seed_torch(seed, Stream.NOISE, self.ranks.rank, self.step, cuda=on_gpu)
        self.step += 1
        rate = self.config.learning_rate(self.step)
        labels = {} if batch.labels is None else {"labels": batch.labels}
        given = batch.conditioning | labels if batch.conditioning else batch.labels
        self.tally.add(self.step, stage, *self.train_step(batch.images, given, stage, rate))

    def _observe(self, step: int, stage: int, loss: float) -> None:
        watch, was_risen = self.watch, self.watch.risen
        watch.add(step, stage, loss, self.config.batch_size)
        if watch.risen and not was_risen:
            advice = way_back(self.folder.checkpoints, watch.good_step)
            say(f"step {step}: the loss rose after step {watch.good_step}, to {loss:.3g}; {advice}")
        elif was_risen and not watch.risen:
            say(f"step {step}: the loss has recovered")

    def _vote(self, signals: list[int]) -> list[int]:
        """Clocks and signals differ between ranks, which must all take the same path."""
        config, now = self.config, time.monotonic()
        limit, every = config.max_minutes, config.checkpoint_every
        return self.ranks.largest(
            signals[0] if signals else 0,
            limit is not None and now - self.start_time >= 60 * limit,
            self.step // every > self.saved_step // every
            or now - self.saved_time >= 60 * config.checkpoint_minutes,
        )

    def _log(self) -> dict[str, float]:
        row = self.tally.take(self.config.batch_size)
        if self.log:
            self.log.write(self.step, row | {"lr": self.config.learning_rate(self.step)})
        return row

    def _check_divergence(self, last: bool) -> None:
        limit = self.config.max_skipped
        # In fp16 a finite loss with overflowing gradients is the loss scale settling.
        if last and not (self.precision == "fp16" and self.tally.loss_is_finite):
            limit = min(limit, _FINAL_STREAK, self.step - self.first_step)
        if self.tally.streak >= limit:
            self._give_up(f"the gradients of the last {self.tally.streak} steps were not finite")

    def _give_up(self, cause: str) -> None:
        if self.watch.risen:
            kept = way_back(self.folder.checkpoints, self.watch.good_step)
        elif self.saved_step:
            kept = f"the checkpoint of step {self.saved_step} is kept"
        else:
            kept = "nothing was saved"
        raise FloatingPointError(f"training diverged at step {self.step}: {cause}; {kept}")

    def _save(self, last: bool) -> None:
        self.tally.settle()
        self._check_divergence(last=False)
        # While steps are being skipped the weights are suspect, and must not push out good ones.
        if last or not self.tally.streak:
            self.ranks.from_leader(lambda: self._write_checkpoint(last))
            self.saved_step, self.saved_time = self.step, time.monotonic()

    def _write_checkpoint(self, last: bool) -> None:
        state = self.train_step.state_dict()
        if not all(t.isfinite().all() for name, t in state.items() if name.startswith("ema.")):
            self._give_up("the weights are not finite")
        folder, watched = self.folder, self.watch.state()
        save_checkpoint(folder.checkpoints, self.step, self.description, state, loss_watch=watched)
        folder.mark_saved(True)
        self._prune(last)

    def _prune(self, last: bool) -> None:
        """Only later losses show that a checkpoint is good, so an older one may have to wait."""
        good_step = self.step if last and self.watch.calm else self.watch.good_step
        keep = self.config.keep_checkpoints
        prune_checkpoints(self.folder.checkpoints, self.step, keep, good_step)

    def _averaged_run(self) -> Run:
        model = copy.deepcopy(self.spare_model)
        model.load_state_dict(self.train_step.ema_state_dict())
        data, device = self.data, self.ranks.device
        return Run.assemble(self.description, model, data.vae, self.step, device, data.text_encoder)

    def _validate(self, signals: list[int]) -> None:
        assert self.log
        assert self.data.validation
        try:
            row = validation_losses(
                self._averaged_run(),
                self.data.validation,
                self.precision,
                partial(_yield_to_signals, signals),
            )
        except _NOT_FATAL as error:
            say(f"no validation at step {self.step}: {error}")
        else:
            self.log.write_validation(self.step, row)
            mean, *stages = (f"{loss:.4g}" for loss in row.values())
            say(f"step {self.step}: validation loss {mean}, by stage {', '.join(stages)}")

    def _evaluate(self, signals: list[int]) -> None:
        assert self.log
        assert self.data.judge
        try:
            scores = self.data.judge.score_run(
                self._averaged_run(),
                self.config.eval_count,
                precision=self.precision,
                callback=watcher(lambda state: _yield_to_signals(signals)),
                **self.sample_options,
            )
        except _NOT_FATAL as error:
            say(f"no evaluation at step {self.step}: {error}")
        else:
            self.log.write_evaluation(self.step, scores)
            say(
                "step {step}: {frechet_name} {frechet:.2f}, KID {kid:.4g} ± {kid_error:.2g}, "
                "precision {precision:.3f}, recall {recall:.3f}".format(**scores)
            )

    def _preview(self, signals: list[int]) -> None:
        assert self.log
        config = self.config
        # A forward pass costs about a third of training on an image.
        trained = 3 * (self.step - self.first_step) * config.batch_size / self.ranks.count
        pace = (time.monotonic() - self.start_time) / trained
        calls = config.preview_count * config.sample_steps
        seconds = pace * calls
        if self.step % config.preview_every and seconds > _LAST_PREVIEW_SECONDS:
            say(f"no last preview, which would take about {seconds:.0f} s; use dvdp sample")
            return

        def advance(state: SamplingState) -> None:
            _yield_to_signals(signals)
            bar.update(0 if state.transition else len(state.u))

        try:
            run = self._averaged_run()
            with progress_bar("preview", total=calls, unit="call", leave=False, delay=2) as bar:
                samples = run.sample(
                    config.preview_count,
                    precision=self.precision,
                    callback=watcher(advance),
                    **self.sample_options,
                )
            images = to_bytes(samples)
        except _NOT_FATAL as error:
            say(f"no preview at step {self.step}: {error}")
        else:
            self.log.write_preview(self.step, to_grid(images))
