"""One rank of a training, as DeepSpeed's launcher starts it.

It loads the model, checks that the recipe can teach it, has the `Trainer` train it, and writes the
output folder.
"""

import json
import logging
import re
import resource
import shutil
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import psutil
import torch
import torch.distributed as distributed
from peft.tuners.lora import ParamWrapper
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback

from sft_core.base.errors import BadInput, Failure
from sft_core.host.workers import serve_job
from sft_core.model.folder import ADAPTER_CONFIG, record_base_model
from sft_core.model.layers import adapted_layers, freeze_towers, parameter_count, trainable
from sft_core.model.loading import check_vocabulary, load_model
from sft_core.model.lora import Targets, new_names
from sft_core.model.out_of_memory import is_out_of_memory
from sft_core.store.models import HISTORY, REFERENCE
from sft_core.text.profile import load_tokenizer
from sft_core.text.token_rows import TokenRows
from sft_core.text.turns import end_ids
from sft_core.training import checkpoints
from sft_core.training.arguments import sft_config
from sft_core.training.batching import BatchSchedule
from sft_core.training.callback import CheckpointCallback
from sft_core.training.job import OOM_ADVICE, Job
from sft_core.training.learnt import save_learnt
from sft_core.training.stats import TrainingStats
from sft_core.training.trainer import Trainer

log = logging.getLogger("sft_core.training.worker")

# While one rank writes and hashes a checkpoint the others wait, and DeepSpeed would give up after
# ten minutes. It is `train.stall_minutes` that ends a training which hangs.
_PEER_TIMEOUT = timedelta(days=1)
_STARTS_AT_ZERO = re.compile("lora_B|lora_embedding_A")
# How many examples, and how many rows of the output layer, the EOS check looks at.
_SAMPLE = 4096
# Distances between rows of the output layer, as a share of the usual distance.
_NEAR_ZERO = 0.05
_NEAR_COPY = 0.1


def train(job: Job) -> TrainingStats:
    try:
        return _train(job)
    except Exception as error:
        if is_out_of_memory(error):  # Not in a micro-batch, so a smaller one would not help.
            raise Failure(f"Out of memory for the model itself. {OOM_ADVICE}\n{error}") from None
        # transformers raises a plain ValueError for this.
        if "DeepSpeed config values that mismatch" in str(error):
            raise BadInput(f"train.deepspeed disagrees with another setting.\n{error}") from None
        raise


def _train(job: Job) -> TrainingStats:
    settings, section, runtime = job.settings, job.execution.train, job.execution.runtime
    _join_ranks(runtime.cuda)
    layout = checkpoints.Layout(
        processes=runtime.processes, zero_stage=section.zero_stage, offload=section.offload
    )
    resumed = checkpoints.newest_intact(job.work, layout)

    rows = TokenRows(job.rows)
    schedule = BatchSchedule.of(rows, settings, np.load(job.order) if job.order else None)
    steps = schedule.steps
    arguments = sft_config(job, steps)  # Before the model, which ZeRO-3 shards as it loads.
    memory = _PeakMemory(runtime.cuda)
    scope = resumed or checkpoints.NEW_SCOPE
    model = _load_base(job, scope)
    check_vocabulary(model, rows.ids)
    targets = Targets(settings.lora, model, scope.text_only) if settings.lora else None
    if targets and not targets.has_output_layer:
        check_eos_is_trained(model, rows, job.tokenizer)
    text_config = model.config.get_text_config()
    attention = text_config._attn_implementation
    trust = runtime.trust_remote_code
    tokenizer = AutoTokenizer.from_pretrained(job.tokenizer, trust_remote_code=trust)
    lora = targets and targets.config()
    for_trl = {"model": model, "args": arguments, "processing_class": tokenizer}
    with targets.adapting() if targets else nullcontext():
        trainer = Trainer(job, rows, schedule, peft_config=lora, **for_trl)
    if job.start and settings.lora:
        load_adapter(trainer.model, job.start)
    trained = parameter_count(*trainable(trainer.model).values())
    total = parameter_count(*model.parameters())
    checkpoints.check_disk(job.work, trained, bool(section.save_steps or section.save_minutes))
    log.info(f"Training {trained:,} of {total:,} parameters ({trained / total:.2%})")
    if targets:
        log.info("%s", targets.describe())
    log.info(
        f"{steps:,} steps of {settings.batch_size} examples in {settings.model.dtype}, on "
        f"{runtime.processes} × {'GPU' if runtime.cuda else 'CPU'} at ZeRO-{layout.zero_stage}"
    )

    callback = CheckpointCallback(trainer, layout, scope)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(callback)
    if resumed:
        log.info("Resuming from step %d", resumed.step)
        trainer.totals = resumed.totals
    trainer.train(resumed and str(checkpoints.folder_of(job.work, resumed.step)))

    best, totals, history = callback.best, trainer.totals, trainer.state.log_history
    if not best:
        trainer.save_model(str(job.output / "model"))
    peak, measured = memory.of_fullest_rank()
    if arguments.should_save:
        if best:
            log.info(f"Keeping the weights of step {best.step}, with held-out loss {best.loss:.4f}")
            shutil.copytree(best.folder(job.work), job.output / "model")
        _finish_output(job, rows, history)
    return TrainingStats(
        steps=trainer.state.global_step,
        tokens=totals.tokens,
        train_seconds=round(totals.seconds, 3),
        resumed_from=resumed.step if resumed else None,
        loss=next(each["loss"] for each in reversed(history) if "loss" in each),
        best_step=best.step if best else None,
        trainable_parameters=trained,
        total_parameters=total,
        dtype=settings.model.dtype,
        optimizer=arguments.optim.value,
        processes=runtime.processes,
        path=trainer.path.name,
        plain_because=trainer.plain_because,
        attention=attention if trainer.plain_because else text_config._attn_implementation,
        fused_by=trainer.path.fusion.by,
        no_liger_because=trainer.path.fusion.no_liger_because,
        sharing_ratio=round(totals.tokens / totals.computed_tokens, 3),
        tokens_per_second=round(totals.tokens / totals.seconds, 1),
        micro_batch_tokens=trainer.max_tokens,
        checkpointed_passes=trainer.checkpointed_passes,
        peak_memory_bytes=peak,
        measured_memory_bytes=measured,
        estimated_memory_bytes=trainer.estimated_bytes,
        adapts=targets.describe() if targets else None,
    )


def _join_ranks(cuda: bool) -> None:
    if not cuda:
        # Otherwise DeepSpeed spends two minutes compiling an op that then leaks shared memory.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = "nccl" if cuda else "gloo"
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, timeout=_PEER_TIMEOUT)


def _load_base(job: Job, scope: checkpoints.Scope) -> Any:
    """The weights to start from. A LoRA that training continues is added to them later."""
    whole_start = job.start if not job.settings.lora else None
    loader = None if scope.own_class else AutoModelForCausalLM
    runtime = job.execution.runtime
    model = load_model(whole_start or job.weights, job.settings.model, runtime, loader=loader)
    if scope.own_class:
        freeze_towers(model)
    return model


def _finish_output(job: Job, rows: TokenRows, history: list[dict[str, float]]) -> None:
    model = job.output / "model"
    for clutter in ("README.md", "training_args.bin"):
        (model / clutter).unlink(missing_ok=True)
    if job.settings.lora:
        _check_adapter_moved(model)
        record_base_model(model, job.execution.base)
    if job.reference and job.start and not job.settings.increment:
        shutil.copytree(job.start, job.output / REFERENCE)
    save_learnt(job.output, rows, job.table, job.start)
    (job.output / HISTORY).write_text(json.dumps(history, indent=1))


class _PeakMemory:
    def __init__(self, cuda: bool) -> None:
        """Create this before loading the model: on a CPU it notes what Python already holds."""
        self._cuda = cuda
        self._runtime = 0 if cuda else psutil.Process().memory_info().rss

    def of_fullest_rank(self) -> tuple[int, int]:
        """The peak bytes, and the part that the budget estimates: on a CPU, less Python's own."""
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        own = torch.cuda.max_memory_allocated() if self._cuda else resident
        peak = torch.tensor([own, own - self._runtime], device="cuda" if self._cuda else "cpu")
        distributed.all_reduce(peak, distributed.ReduceOp.MAX)
        return int(peak[0]), int(peak[1])


def load_adapter(model: Any, folder: Path) -> None:
    """Copy a saved adapter into the model's new one. PEFT's loader would ignore a mismatch."""
    base, saved = model.get_base_model(), load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    names = new_names(base, folder)
    saved = {names.get(name, name): each for name, each in saved.items()}
    theirs, ours = json.loads((folder / ADAPTER_CONFIG).read_bytes()), model.peft_config["default"]
    trained = {name.replace(".default", ""): each for name, each in trainable(model).items()}
    # An adapter of the first release may also cover a vision tower, where it stayed at zero.
    idle = {name for name in saved.keys() - trained.keys() if _is_idle(name, saved)}
    shapes = {name: each.shape for name, each in saved.items() if name not in idle}
    # Releases left out experts and embeddings that a recipe named. Those start from nothing.
    fresh = {id(each) for layer in _beyond_linear(base) for each in layer.parameters()}
    trained = {
        name: each for name, each in trained.items() if name in saved or id(each) not in fresh
    }
    with deepspeed.zero.GatheredParameters(list(trained.values()), modifier_rank=0):
        fits = shapes == {name: each.shape for name, each in trained.items()}
        if not fits or theirs["lora_alpha"] != ours.lora_alpha or theirs.get("use_rslora"):
            raise BadInput(
                "train.init_from: the adapter does not fit this recipe. It is for "
                f"{theirs.get('base_model_name_or_path')}, with lora.rank={theirs['r']}, "
                f"lora.alpha={theirs['lora_alpha']} and lora.modules={theirs['target_modules']}."
            )
        with torch.no_grad():
            for name, parameter in trained.items():
                parameter.copy_(saved[name])


def _check_adapter_moved(folder: Path) -> None:
    weights = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    zero_at_first = (each for name, each in weights.items() if _STARTS_AT_ZERO.search(name))
    if not any(weight.any() for weight in zero_at_first):
        raise Failure(
            "The adapter is still zero after training, so nothing was learnt. Check "
            "train.learning_rate, and that the warm-up does not take every step."
        )


def _beyond_linear(model: Any) -> list[Any]:
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    layers = adapted_layers(model).values()
    return [each for each in layers if each in tables or isinstance(each, ParamWrapper)]


def _is_idle(name: str, weights: dict[str, torch.Tensor]) -> bool:
    return not weights.get(name.replace("lora_A", "lora_B"), weights[name]).any()


def check_eos_is_trained(model: Any, rows: TokenRows, tokenizer: Path) -> None:
    """Refuse a base model that cannot write the token that ends a turn.

    If that token's row of the output layer was never trained, no adapter on other layers can make
    it the likeliest, and the model would never stop writing. Its loss would fall all the same.
    """
    # A classifier never has to stop writing.
    sample = [each for each in rows.stable_sample(_SAMPLE) if rows.examples["label"][each] < 0]
    if not sample:
        return
    weight = model.get_output_embeddings().weight
    last_ids = {int(each.ids[-1]) for example in sample for each in rows.sequences(example)}
    used = [each for each in end_ids(tokenizer) if each in last_ids]
    spread = getattr(model.config.get_text_config(), "initializer_range", 0.02)
    with deepspeed.zero.GatheredParameters([weight]):
        untrained = [each for each in used if is_untrained(weight.detach(), each, spread)]
    if untrained:
        token = load_tokenizer(tokenizer).id_to_token(untrained[0])
        raise BadInput(
            f"model.name: the model was never trained on {token}, which ends each turn, and this "
            "LoRA cannot teach it that token, so it would never stop writing. Add embed_tokens and "
            "lm_head to lora.modules, train every weight (--set lora.rank=0), start from the "
            "instruct model, or name a model.chat_template that ends its turns with the model's "
            "own end-of-text token."
        )


def is_untrained(weight: torch.Tensor, token: int, initial_spread: float) -> bool:
    """Whether the token's row looks untrained: zero, the mean (from a resize), still as it was
    initialized, or a near copy of other unused rows. If all rows are random, none counts."""
    picked = np.linspace(0, len(weight) - 1, min(len(weight), _SAMPLE)).astype(int)
    sample, row = weight[picked].float(), weight[token].float()
    centre, lengths = sample.mean(0), sample.norm(dim=1)
    usual_distance = (sample - centre).norm(dim=1).median()
    from_zero, from_mean = row.norm() / lengths.median(), (row - centre).norm() / usual_distance
    if min(from_zero, from_mean) < _NEAR_ZERO:
        return True

    drawn, noise = initial_spread * len(row) ** 0.5, 4 / (2 * len(row)) ** 0.5
    as_drawn = ((torch.cat([lengths, row.norm()[None]]) / drawn) - 1).abs() < noise
    is_aimless = torch.cosine_similarity(row, centre, dim=0).abs() < 4 / len(row) ** 0.5
    if as_drawn[-1] and is_aimless and as_drawn.float().mean() < 0.02:
        return True

    distances = torch.cat([(block.float() - row).norm(dim=1) for block in weight.split(_SAMPLE)])
    twins = int((distances < _NEAR_COPY * usual_distance).sum()) - 1
    return twins > 1  # One twin may be a deliberate copy of the end-of-text token's row.


if __name__ == "__main__":
    serve_job(Job, lambda job: train(job).as_figures())
    distributed.destroy_process_group()
