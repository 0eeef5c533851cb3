"""A Trainer callback that logs progress, checkpoints, keeps the best weights and stops on NaN."""

import json
import logging
import math
import shutil
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from transformers import TrainerCallback

from sft_core.base.errors import Failure
from sft_core.base.frozen import Document
from sft_core.host.watchdog import heartbeat
from sft_core.store.models import LIVE_HISTORY
from sft_core.training import checkpoints
from sft_core.training.trainer import Trainer

log = logging.getLogger(__name__)

_BEST = "best.json"
# For `train.patience`, a loss has not fallen unless by this share. Some creep down for ever.
_LEAST_FALL = 0.001


class Best(Document):
    step: int
    loss: float

    def folder(self, work: Path) -> Path:
        return work / f"best-{self.step}"


class CheckpointCallback(TrainerCallback):
    def __init__(
        self, trainer: Trainer, layout: checkpoints.Layout, scope: checkpoints.Scope
    ) -> None:
        self._trainer, self._layout, self._work = trainer, layout, trainer.job.work
        self._scope, selection = scope, trainer.job.settings.keep_best
        self._patience = selection.patience if selection else None
        self.best = Best.load(self._work / _BEST) if (self._work / _BEST).exists() else None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer.prepare_path()
        self._saved = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loss, minutes = self._trainer.step_loss, self._trainer.job.execution.train.save_minutes
        is_due = minutes is not None and time.monotonic() - self._saved > 60 * minutes
        # Each rank has its own share of the loss and its own clock, and all must act alike.
        sums = torch.stack([loss.float(), loss.new_tensor(is_due).float()])
        distributed.all_reduce(sums)
        loss, votes = sums.tolist()
        if not math.isfinite(loss):
            raise Failure(
                f"The loss is {loss} at step {state.global_step}. Lower train.learning_rate, "
                "or use a wider model.dtype."
            )
        if args.fp16 and self._trainer.model_wrapped.optimizer.overflow:
            self._note_skipped(state.global_step, state.max_steps)
        control.should_save |= votes > 0
        if self._patience and control.should_evaluate:  # This step may turn out to be the last.
            control.should_log = True
        if state.global_step == state.max_steps:
            # Trainer, resumed from a checkpoint of the last step, would take one step more.
            control.should_save = False
            control.should_log = True
            control.should_evaluate = bool(self._trainer.holdout)

    def _note_skipped(self, step: int, steps: int) -> None:
        """DeepSpeed skips a step whose float16 gradients overflow, and scales the loss less."""
        engine = self._trainer.model_wrapped
        scale = engine.optimizer.loss_scale
        if engine.skipped_steps == steps or (engine.optimizer.dynamic_loss_scale and scale <= 1):
            raise Failure(
                f"The gradients overflowed float16 in {engine.skipped_steps} of {step} steps, down "
                f"to a loss scale of {scale:g}. Use model.dtype=bfloat16, or float32."
            )
        log.info("step %d is skipped: float16 overflowed. The loss scale is %g", step, scale)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        step, totals = state.global_step, self._trainer.totals
        if "eval_loss" in logs:
            log.info("step %d: held-out loss %.4f", step, logs["eval_loss"])
        if "loss" in logs:
            state.log_history[-1] |= totals.model_dump()
        if args.should_save and self._trainer.job.execution.train.report_to:
            with (self._work / LIVE_HISTORY).open("a") as file:
                print(json.dumps(state.log_history[-1]), file=file)
        if "loss" not in logs:
            return
        left = timedelta(seconds=round(totals.seconds / step * (state.max_steps - step)))
        router = f"router {logs['router_loss']:.3f}  " if "router_loss" in logs else ""
        log.info(
            f"step {step}/{state.max_steps}  loss {logs['loss']:.4f}  {router}"
            f"lr {logs['learning_rate']:.2e}  {totals.tokens / totals.seconds:,.0f} tokens/s  "
            f"{left} left",
            extra={"progress": step / state.max_steps},
        )

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        distributed.barrier()
        if args.should_save:
            step, totals = state.global_step, self._trainer.totals
            checkpoints.finish(self._work, step, self._layout, totals, self._scope)
        distributed.barrier()  # Or `finish` could delete the next one, begun by another rank.
        self._saved = time.monotonic()
        heartbeat()

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any
    ) -> None:
        previous, loss = self.best, metrics["eval_loss"]
        # A checkpoint has the history, so a resumed training stops where it would have.
        losses = [each["eval_loss"] for each in state.log_history if "eval_loss" in each]
        if self._patience and state.global_step < state.max_steps:
            earlier, recent = losses[: -self._patience], losses[-self._patience :]
            if earlier and not min(recent) < (1 - _LEAST_FALL) * min(earlier):
                log.info(
                    "step %d: the loss has stopped falling (train.patience)", state.global_step
                )
                # Resumed from a checkpoint of this step, it would go on.
                control.should_training_stop, control.should_save = True, False
        if not self._trainer.job.settings.keep_best or (previous and not loss < previous.loss):
            return
        self.best = Best(step=state.global_step, loss=loss)
        self._trainer.save_model(str(self.best.folder(self._work)))
        if args.should_save:
            self.best.save(self._work / _BEST)
            if previous and previous.step != self.best.step:
                shutil.rmtree(previous.folder(self._work))
