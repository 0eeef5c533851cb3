"""One rank of a training, as the `deepspeed` launcher starts it."""

import json
import logging
import math
import shutil
from contextlib import nullcontext
from datetime import timedelta

import deepspeed
import numpy as np
import torch.distributed as distributed
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback

from sft_core.base.errors import BadInput, Failure
from sft_core.host.workers import serve_job
from sft_core.model.folder import record_base_model
from sft_core.model.layers import freeze_towers, parameter_count, trainable
from sft_core.model.loading import check_vocabulary, load_model
from sft_core.model.lora import Targets
from sft_core.model.out_of_memory import is_out_of_memory
from sft_core.model.self_check import fusing_figures
from sft_core.store import Figures
from sft_core.store.models import GROUPS, ROW_IDS
from sft_core.text.token_rows import TokenRows
from sft_core.training import checkpoints
from sft_core.training.adapters import check_adapter_moved, load_adapter
from sft_core.training.arguments import sft_config
from sft_core.training.batching import Schedule
from sft_core.training.budgeting import PeakMemory
from sft_core.training.job import Job
from sft_core.training.markers import check_end_tokens
from sft_core.training.oom_fallback import ADVICE
from sft_core.training.supervisor import Supervisor
from sft_core.training.trainer import Trainer

log = logging.getLogger("sft_core.training.worker")

# While one rank writes and hashes a checkpoint the others wait, and DeepSpeed would give up after
# ten minutes. It is `train.stall_minutes` that ends a training which hangs.
_PEER_TIMEOUT = timedelta(days=1)


def join_ranks(cuda: bool) -> None:
    if not cuda:
        # Otherwise DeepSpeed spends two minutes compiling an op that then leaks shared memory.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = "nccl" if cuda else "gloo"
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, timeout=_PEER_TIMEOUT)


def train(job: Job) -> Figures:
    try:
        return _train(job)
    except Exception as error:
        if is_out_of_memory(error):  # Not in a micro-batch, so a smaller one would not help.
            raise Failure(f"Out of memory for the model itself. {ADVICE}\n{error}") from None
        if "DeepSpeed config values that mismatch" in str(error):
            raise BadInput(f"train.deepspeed disagrees with another setting.\n{error}") from None
        raise


def _train(job: Job) -> Figures:
    settings, section, runtime = job.settings, job.execution.train, job.execution.runtime
    join_ranks(runtime.cuda)
    layout = checkpoints.Layout(
        processes=runtime.processes, zero_stage=section.zero_stage, offload=section.offload
    )
    resumed = checkpoints.newest_intact(job.work, layout)

    rows = TokenRows(job.rows)
    schedule = Schedule(rows.groups_to_shuffle, settings.batch_size, settings.seed)
    steps = settings.max_steps or math.ceil((settings.epochs or 1) * schedule.steps_per_epoch)
    arguments = sft_config(job, steps)  # Before the model, which ZeRO-3 shards as it loads.
    memory = PeakMemory(runtime.cuda)
    whole_start = job.start if not settings.lora else None
    scope = resumed or checkpoints.NEW_SCOPE
    loader = None if scope.own_class else AutoModelForCausalLM
    model = load_model(whole_start or job.weights, settings.model, runtime, loader=loader)
    check_vocabulary(model, rows.ids)
    if scope.own_class:
        freeze_towers(model)
    targets = Targets(settings.lora, model, scope.text_only) if settings.lora else None
    if targets and not targets.has_output_layer:
        check_end_tokens(model, rows, job.tokenizer)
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

    supervisor = Supervisor(trainer, layout, scope)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(supervisor)
    if resumed:
        log.info("Resuming from step %d", resumed.step)
        trainer.totals = resumed.totals
    trainer.train(resumed and str(checkpoints.folder_of(job.work, resumed.step)))

    best, totals, history = supervisor.best, trainer.totals, trainer.state.log_history
    if not best:
        trainer.save_model(str(job.output / "model"))
    peak, tensors = memory.of_fullest_rank()
    if arguments.should_save:
        if best:
            log.info(f"Keeping the weights of step {best.step}, with held-out loss {best.loss:.4f}")
            shutil.copytree(best.folder(job.work), job.output / "model")
        _finish_output(job, rows, history)
    return {
        "steps": steps,
        "tokens": totals.tokens,
        "train_seconds": round(totals.seconds, 3),
        "resumed_from": resumed and resumed.step,
        "loss": next(each["loss"] for each in reversed(history) if "loss" in each),
        "best_step": best and best.step,
        "trainable_parameters": trained,
        "total_parameters": total,
        "dtype": settings.model.dtype,
        "optimizer": arguments.optim.value,
        "processes": runtime.processes,
        "path": trainer.path.name,
        "plain_because": trainer.plain_because,
        "attention": attention if trainer.plain_because else text_config._attn_implementation,
        **fusing_figures(trainer.path),
        "sharing_ratio": round(totals.tokens / totals.computed_tokens, 3),
        "tokens_per_second": round(totals.tokens / totals.seconds, 1),
        "micro_batch_tokens": trainer.max_tokens,
        "checkpointed_passes": trainer.checkpointed_passes,
        "peak_memory_bytes": peak,
        "measured_memory_bytes": tensors,
        "estimated_memory_bytes": trainer.estimated_bytes,
        "adapts": targets and targets.describe(),
    }


def _finish_output(job: Job, rows: TokenRows, history: list[dict[str, float]]) -> None:
    model = job.output / "model"
    for clutter in ("README.md", "training_args.bin"):
        (model / clutter).unlink(missing_ok=True)
    if job.settings.lora:
        check_adapter_moved(model)
        record_base_model(model, job.execution.base)
    # So that the gate can leave out whatever a model was trained on, if the split ever moves.
    for file, column in ((GROUPS, "group"), (ROW_IDS, "id")):
        earlier = map(np.load, job.start.glob(file)) if job.start else ()
        np.save(job.output / file, np.unique(np.concatenate([rows.examples[column], *earlier])))
    (job.output / "history.json").write_text(json.dumps(history, indent=1))


if __name__ == "__main__":
    serve_job(Job, train)
    distributed.destroy_process_group()
