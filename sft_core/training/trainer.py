"""TRL's `SFTTrainer`, changed to split each optimizer step into micro-batches that fit in memory.

A step takes its examples from the `BatchSchedule`, and the `Loss` makes terms of them. `split_step`
divides those into waves. In each wave, every rank takes one micro-batch forward, by a `ModelPath`
that gives its loss, and backward.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as distributed
from datasets import Dataset
from peft import PeftModel
from peft.tuners.lora import Embedding, ParamWrapper
from torch import Tensor
from trl import SFTTrainer

from sft_core.base.errors import BadInput
from sft_core.host.hardware import Device
from sft_core.host.watchdog import heartbeat
from sft_core.memory.budget import Budget, Footprint, ParameterCounts, Shape
from sft_core.memory.forecast import LongestRow, forecast
from sft_core.memory.measuring import count_weights, measure_activations
from sft_core.model import kernels
from sft_core.model.layers import parameter_count, shape_of, text_modules, trainable
from sft_core.model.loading import check_continues_text
from sft_core.model.out_of_memory import is_out_of_memory
from sft_core.model.output_layer import Criterion
from sft_core.model.paths import ModelPath, choose_path, probe
from sft_core.model.routing import router_of
from sft_core.model.tree import WholeRow
from sft_core.text.token_rows import TokenRows, Tokens
from sft_core.training.batching import Batch, BatchSchedule, split_step
from sft_core.training.checkpoints import Totals
from sft_core.training.job import Job, OomFallback, memory_setup
from sft_core.training.losses import CrossEntropy, Dpo, Loss, Term, sequences_of

log = logging.getLogger(__name__)

MOST_ELEMENTS = 2**31 - 2**16
"""In one tensor of bitsandbytes, whose kernels count in int32. The margin is for ZeRO's padding."""
# The most held-out examples to split into micro-batches at once.
_EVAL_BATCH = 64


@dataclass(frozen=True)
class _MicroBatch:
    sequences: Batch
    criterion: Criterion | None
    weight: float
    wave: int


class Trainer(SFTTrainer):
    path: ModelPath  # The forward pass: with shared prefixes (fast), or transformers' own (plain).
    control: Any
    step_loss: torch.Tensor

    def __init__(self, job: Job, rows: TokenRows, schedule: BatchSchedule, **options: Any) -> None:
        # The rows are memory-mapped and scheduled by us; TRL only needs to see that there are some.
        nominal = Dataset.from_dict({"example": [0]})
        super().__init__(train_dataset=nominal, eval_dataset=nominal, data_collator=list, **options)
        self.loss_is_scaled_for_ga = True
        self.job, self.rows, self.schedule = job, rows, schedule
        self.loss = _loss_on(rows, job, job.reference)
        self.holdout = None
        if job.execution.train.eval_steps:
            self.holdout = _loss_on(TokenRows(job.holdout), job, job.holdout_reference)
        self.totals = Totals()
        self.checkpointed_passes = 0
        self.estimated_bytes = 0
        """The estimated peak memory of the largest pass so far."""
        self._fallback = OomFallback.of(job.work)
        is_lora = isinstance(self.model, PeftModel)
        self._base = self.model.get_base_model() if is_lora else self.model
        # Now, since reading a weight that ZeRO-3 manages can make it gather that for good.
        self._counts = count_weights(self._base, job.settings.lora.rank if job.settings.lora else 0)
        _gather_whole(self._base)
        self.loss.prepare(self._base)
        # What a rank with nothing to do runs, with weight 0, to stay in step with the others.
        self._filler = [Tokens.spanning(probe(rows.ids, 2), [(1, 2)])]

    def prepare_path(self) -> None:
        """Set `path`, the forward pass, and the memory budget. `callback.py` calls this as training
        begins, once DeepSpeed has the model."""
        longest = max(each.rows.longest for each in (self.loss, self.holdout) if each and each.rows)
        wanted = self.job.execution.runtime.share_prefixes
        settings = self.job.settings
        check_continues_text(self._base)  # The plan had only the word of a large model for it.
        router = router_of(self._base, settings.router_loss, settings.adapts_experts)
        if router:
            log.info("The router's loss is added, with a coefficient of %g", router.coefficient)
        elif settings.adapts_experts and settings.router_loss is None:
            log.info("No router's loss is added: this model has none of its own")
        self.path, self.plain_because = choose_path(self._base, self.rows.ids, longest, wanted)
        self.path.router = router
        self.budget = _agreed_budget(self.job, self._counts, self.path, self._fallback)
        self.path.call = self.model_wrapped
        row = LongestRow.of(*self.rows.longest_of(self.schedule.reached()))
        forecast(self.budget, row).enforce()
        capacity = self.budget.capacity(self.budget.always_checkpoints)
        self.max_tokens = max(1, min(capacity, self._fallback.max_tokens or capacity))
        self._clock = time.perf_counter()

    def create_optimizer(self, *args: Any, **options: Any) -> Any:
        optimizer = super().create_optimizer(*args, **options)
        # 8-bit optimizers limit the size of a parameter group. ZeRO-3 already splits its groups.
        stage = self.accelerator.state.deepspeed_plugin.zero_stage
        if type(optimizer).__module__.startswith("bitsandbytes") and stage < 3:
            shards = self.args.world_size if stage else 1
            optimizer.param_groups = split_groups(optimizer.param_groups, shards)
        return optimizer

    def get_train_dataloader(self) -> list[dict[str, Any]]:
        """An empty batch for each step. `training_step` finds the examples by step number."""
        return [{}] * self.args.max_steps

    def training_step(self, model: Any, *_: Any, **__: Any) -> torch.Tensor:
        examples = self.schedule.examples(self.state.global_step).tolist()
        waves = self._waves(self.loss, examples, WholeRow if self.path.router else Tokens)
        terms = [term for wave in waves for batch in wave for term in batch]
        count, sequences = sum(term.size for term in terms), sequences_of(terms)
        self._routing = self._counted([wave[self.args.process_index] for wave in waves])
        self.step_loss, computed = torch.zeros((), device=self.path.device), 0
        for index, wave in enumerate(waves):
            shapes = [Shape.of(self.path.name, sequences_of(batch)) for batch in wave]
            own = wave[self.args.process_index]
            computed += sum(shape.tokens for shape in shapes)
            checkpointed = any(map(self.budget.needs_recompute, shapes))
            self._checkpoint_activations(checkpointed)
            needs = (self.budget.need(shape, checkpointed).total for shape in shapes)
            self.estimated_bytes = max(self.estimated_bytes, *needs)
            self.accelerator.sync_gradients = wave is waves[-1]
            # DeepSpeed averages over the ranks. With this weight that makes the mean over all the
            # terms of the step, however they were split.
            weight, criterion = (len(wave) / count, self.loss.criterion(own)) if own else (0, None)
            batch = _MicroBatch(sequences_of(own) or self._filler, criterion, weight, index)
            may_checkpoint = not checkpointed and self.budget.setup.checkpointing is None
            with self._watching(own, may_checkpoint):
                super().training_step(model, {"batch": batch})
        if self._routing:
            self._metrics["train"]["router_loss"].append(self._routing.loss)

        started, self._clock = self._clock, time.perf_counter()
        self.totals = Totals(
            tokens=self.totals.tokens + sum(len(sequence.ids) for sequence in sequences),
            computed_tokens=self.totals.computed_tokens + computed,
            seconds=self.totals.seconds + self._clock - started,
        )
        return self.step_loss

    def compute_loss(self, model: Any, inputs: dict[str, _MicroBatch], **_: Any) -> torch.Tensor:
        """What the backward pass starts from. The router's part stays out of the logged loss."""
        batch = inputs["batch"]
        if self._routing:
            summed, for_router = self._routing.forward(batch.wave, batch.criterion)
        else:
            summed = self.path.summed_loss(batch.sequences, batch.criterion)
            for_router = torch.zeros_like(summed)
        self.step_loss += summed.detach() * batch.weight
        return summed * batch.weight + for_router * self.args.world_size

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """The held-out loss, as a mean over terms, which Trainer's mean over batches is not."""
        assert self.holdout
        self.model_wrapped.eval()
        examples = self.holdout.rows.stable_sample(self.job.execution.eval_rows).tolist()
        sums = torch.zeros(2, dtype=torch.float64)
        for start in range(0, len(examples), _EVAL_BATCH):
            for wave in self._waves(self.holdout, examples[start : start + _EVAL_BATCH]):
                own = wave[self.args.process_index]
                with self._watching(own, may_checkpoint=False):
                    by_sequence = self.path.losses(sequences_of(own) or self._filler)
                if own:
                    losses = sums.new_tensor([float(each.sum()) for each in by_sequence])
                    sums[0] += (self.holdout.criterion(own) or torch.sum)(losses)
                    sums[1] += sum(term.size for term in own)
        sums = sums.to(self.path.device)
        distributed.all_reduce(sums)
        metrics = {"eval_loss": float(sums[0] / sums[1])}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.state.epoch = self.state.global_step / self.schedule.steps_per_epoch
        super().log(logs, start_time)

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        """Decay only matrices, picked by shape since no list of names covers all models' norms."""
        return [name for name, each in model.named_parameters() if len(shape_of(each)) > 1]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call:
            return  # DeepSpeed's part of a checkpoint already holds the weights.
        if not isinstance(self.model, PeftModel):
            super().save_model(output_dir)
            return
        # Trainer would copy the whole base model to save the adapter.
        trained = trainable(self.model)
        with deepspeed.zero.GatheredParameters(list(trained.values())):
            weights = {name: each.detach().to("cpu", copy=True) for name, each in trained.items()}
        if self.args.should_save:
            self.model.save_pretrained(output_dir, state_dict=weights, save_embedding_layers=False)
            self.processing_class.save_pretrained(output_dir)

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Write no model card here: the publish step writes it."""

    @contextmanager
    def _watching(self, batch: list[Term], may_checkpoint: bool) -> Iterator[None]:
        """Wrap one pass: send a heartbeat after it, or end the attempt if memory runs out."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            tokens = self.path.cost(sequences_of(batch) or self._filler)
            self._fallback.escalate(self.job.work, tokens, len(batch), may_checkpoint)
        heartbeat()

    def _counted(self, batches: list[list[Term]]) -> "StepRouting | None":
        """The step's routing, ready for its first wave. None if no router's loss is trained."""
        if not self.path.router:
            return None
        routing = StepRouting(self.path, list(map(sequences_of, batches)), self._filler)
        self.model_wrapped.train()
        for wave, batch in enumerate(batches[1:], start=1):
            with self._watching(batch, may_checkpoint=False):
                routing.count(wave)
        return routing

    def _waves(
        self, loss: Loss, examples: Sequence[int], kind: type[Tokens] = Tokens
    ) -> list[list[list[Term]]]:
        groups = [
            [
                term._replace(sequences=[kind(*each) for each in term.sequences])
                for example in members
                for term in loss.terms(example)
            ]
            for _, members in groupby(examples, key=loss.rows.examples["group"].__getitem__)
        ]
        return split_step(
            groups,
            self.args.world_size,
            lambda batch: self.path.cost(sequences_of(batch)),
            self.max_tokens,
            self.job.execution.runtime.micro_batch_size,
            lambda batch: self.budget.holds_batch(sequences_of(batch)),
        )

    def _checkpoint_activations(self, wanted: bool) -> None:
        self.checkpointed_passes += wanted
        if wanted == self._base.is_activation_checkpointing:
            return
        if wanted:
            self._base.activation_checkpointing_enable({"use_reentrant": False})
            self._base.disable_input_require_grads()  # Only the reentrant kind needs them.
        else:
            self._base.activation_checkpointing_disable()


class StepRouting:
    """One rank's passes of a step, each with its share of the router's loss (model/routing.py).

    No backward pass can start before the whole step's load is known. So `count` every wave but the
    first, and then `forward` them all in order. A step of one wave costs nothing more.
    """

    def __init__(self, path: ModelPath, batches: Sequence[Batch], filler: Batch) -> None:
        """`batches` has this rank's micro-batch of each wave. An empty one runs `filler`."""
        assert path.router
        self._path, self._router, self._batches, self._filler = path, path.router, batches, filler
        self._load = torch.zeros((), device=path.device)
        # A wave's two passes draw the same dropout and jitter, and so choose the same experts.
        self._seeds = torch.randint(2**32, (len(batches),)).tolist()

    @torch.no_grad()
    def count(self, wave: int) -> None:
        # With one label to a row, the output layer has next to nothing to do.
        rows = [WholeRow(ids, targets[-1:]) for ids, targets in self._batches[wave]]
        self._load = self._load + self._run(wave, rows)[1]

    def forward(self, wave: int, criterion: Criterion | None = None) -> tuple[Tensor, Tensor]:
        """The wave's summed loss, and its share of the router's term."""
        summed, load = self._run(wave, self._batches[wave], criterion)
        if wave == 0:
            self._load = self._load + load.detach()
            if distributed.is_initialized():
                distributed.all_reduce(self._load)
        return summed, self._router.coefficient * self._router.loss(load, self._load)

    @property
    def loss(self) -> float:
        """The whole step's, before the coefficient, as transformers' `aux_loss` is."""
        return self._router.loss(self._load, self._load).item()

    def _run(
        self, wave: int, rows: Sequence[Tokens], criterion: Criterion | None = None
    ) -> tuple[Tensor, Tensor]:
        torch.manual_seed(self._seeds[wave])
        summed, load = self._path.routed(rows or self._filler, criterion)
        return summed, load * bool(rows)


def _loss_on(rows: TokenRows, job: Job, reference: Path | None) -> Loss:
    if job.settings.beta is None:
        return CrossEntropy(rows)
    assert reference
    return Dpo(rows, reference, job.settings.beta)


def _agreed_budget(job: Job, counts: ParameterCounts, path: ModelPath, oom: OomFallback) -> Budget:
    """The budget of the rank with the least memory: all ranks must split a step the same way."""
    device = job.execution.runtime.device
    if path.device.type == "cuda":  # Another node's GPUs may differ from the launching host's.
        gpu = torch.cuda.get_device_properties(path.device)
        capability = kernels.capability(path.device)
        device = Device(name=gpu.name, memory=gpu.total_memory, capability=capability)
    setup = memory_setup(job.settings, job.execution, device)
    footprint = Footprint(weights=counts, activations=measure_activations(path))
    own = Budget(footprint, setup.but(checkpointing=True) if oom.checkpointing else setup)
    budgets = [own] * distributed.get_world_size()
    distributed.all_gather_object(budgets, own)
    return min(budgets, key=lambda each: (each.capacity(False), each.usable))


def split_groups(groups: list[dict[str, Any]], shards: int) -> list[dict[str, Any]]:
    """Split each parameter group that is too large into several with the same settings. ZeRO hands
    the optimizer this rank's shard of a group as one flat tensor, which must be under the limit."""
    most = MOST_ELEMENTS * shards
    parts: list[dict[str, Any]] = []
    for group in groups:
        parts.append(group | {"params": []})
        size = 0
        for parameter in group["params"]:
            if (count := parameter_count(parameter)) > most:
                raise BadInput(
                    f"train.adam_8bit: one of the model's tensors has {count:,} weights, which is "
                    "more than an 8-bit optimizer can count. Turn it off, or use more GPUs."
                )
            if size + count > most:
                parts.append(group | {"params": []})
                size = 0
            parts[-1]["params"].append(parameter)
            size += count
    return parts


def _gather_whole(model: Any) -> None:
    """ZeRO-3 gathers a module's weights when it is called. PEFT reads those of a LoRA on experts or
    embeddings without a call, and so does a state-space layer those of its convolution."""
    for module in text_modules(model):
        has_convolution = any(isinstance(each, torch.nn.Conv1d) for each in module.children())
        if has_convolution or isinstance(module, ParamWrapper | Embedding):
            for weight in (each for part in module.children() for each in part.parameters()):
                deepspeed.zero.register_external_parameter(module, weight)
