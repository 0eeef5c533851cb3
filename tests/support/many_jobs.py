"""Runs many training jobs under one start of the real launcher, which takes longer than they do."""

import gc
import os
import shutil
import sys
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as distributed
from accelerate.state import AcceleratorState, GradientState
from bitsandbytes.optim.optimizer import Optimizer2State
from deepspeed.accelerator import get_accelerator
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.host.devices import Node
from sft_core.host.hardware import gpus
from sft_core.host.workers import run_workers, serve_job
from sft_core.training import checkpoints, launcher, trainer, worker
from sft_core.training.job import Job
from sft_core.training.trainer import Trainer
from tests.support.full_size import allocations


class Jobs(Frozen):
    jobs: dict[str, Job]
    room: dict[str, int] = {}
    """For some jobs, the most tokens that fit with checkpointing. Without it, none do."""
    most_elements: dict[str, int] = {}
    """For some, what stands for the largest int32."""
    released: tuple[str, ...] = ()
    """The jobs to start as the last release did, under `AutoModelForCausalLM`."""
    goes_on: bool = False
    """After a job that crashes."""

    def run(self, ranks, folder):
        """Each job's figures, by name."""
        node = Node(host="localhost", slots=tuple(range(ranks)), processes=ranks)
        [start] = launcher.launchers([node], bool(gpus()), self, "tests.support.many_jobs")
        path = {"PYTHONPATH": ":".join([str(Path(__file__).parents[2]), *sys.path])}
        [results] = run_workers([replace(start, environment=start.environment | path)], folder)
        return results


def cramped(room):
    compute = Trainer.compute_loss

    def compute_loss(self, model, inputs, **options):
        tokens = self.path.cost(inputs["batch"].sequences)
        if room and not (self._base.is_activation_checkpointing and tokens <= room):
            torch.empty(1 << 50, device=self.path.device)
        return compute(self, model, inputs, **options)

    return patch.object(Trainer, "compute_loss", compute_loss)


@contextmanager
def eight_bit_steps():
    """The size of each tensor that bitsandbytes is asked to update."""
    sizes, update = [], Optimizer2State.update_step

    def noting(self, group, parameter, *places):
        sizes.append(parameter.numel())
        return update(self, group, parameter, *places)

    with patch.object(Optimizer2State, "update_step", noting):
        yield sizes


@contextmanager
def pinned_blocks():
    """The bytes of each tensor that DeepSpeed asks to have pinned, which a CPU cannot do."""
    sizes = []

    def noting(tensor, **_):
        sizes.append(tensor.nbytes)
        return tensor

    with patch.object(get_accelerator(), "pin_memory", noting):
        yield sizes


def peer_timeout():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return distributed.group.WORLD._get_backend(device).options._timeout


def train_each(batch):
    results = {}
    for name, job in batch.jobs.items():
        print(f"=== {name}")
        job.work.mkdir(exist_ok=True)
        if os.environ["RANK"] == "0":
            shutil.rmtree(job.output, ignore_errors=True)
            job.output.mkdir(parents=True)
        try:
            scope = checkpoints.NEW_SCOPE.but(own_class=name not in batch.released)
            most = batch.most_elements.get(name, trainer.MOST_ELEMENTS)
            with (
                cramped(batch.room.get(name)),
                patch.object(trainer, "MOST_ELEMENTS", most),
                patch.object(checkpoints, "NEW_SCOPE", scope),
                eight_bit_steps() as sizes,
                nullcontext() if job.execution.runtime.cuda else pinned_blocks() as pinned,
                # DeepSpeed refuses float16 on most CPUs, though all of its code for it runs there.
                patch.object(get_accelerator(), "is_fp16_supported", lambda: True),
                allocations(device="cpu") if name.startswith("watched") else nullcontext() as seen,
            ):
                results[name] = worker.train(job).as_figures() | {
                    "peak_of_tensors": seen and seen.peak,
                    "largest_step": max(sizes, default=None),
                    "pinned": pinned,
                    "peer_timeout_minutes": peer_timeout().total_seconds() / 60,
                }
        except Failure as failure:
            results[name] = {"failure": str(failure)}
        except Exception:
            if not batch.goes_on:
                raise
            results[name] = {"crash": traceback.format_exc()}
        distributed.barrier()
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        gc.collect()
    return results


if __name__ == "__main__":
    serve_job(Jobs, train_each)
