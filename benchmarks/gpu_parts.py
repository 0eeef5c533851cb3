"""The parts of `make gpu-check`. Each runs in a folder of its own, and yields what it finds.

Without a GPU they all run at a tiny size, which tests only the check itself.
"""

import json
import logging
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from benchmarks.gpu_check import FOUND, ROOT
from sft_core.base.locations import write_atomically
from sft_core.commands import smoke_test
from sft_core.config.recipe import Request, resolve
from sft_core.config.settings import Recipe
from sft_core.host.fork_server import forking_from
from sft_core.host.hardware import AMPERE, cores, gpus, precision_for
from sft_core.model.files import pin_model
from sft_core.pipeline.preloading import fork_server
from sft_core.store import Home
from sft_core.text.encoding import Encoded, Masked
from sft_core.text.token_rows import TokenWriter

Findings = Iterator[dict[str, Any]]

_MODEL = Path("../weights")
"""The folder of the part `weights`."""
_MEMORY_FOR_THE_7B = 75e9
_STEPS, _WARM_UP, _VERDICT = 6, 2, 12


class Workload(NamedTuple):
    """Rows of random tokens, in the shape of graded solutions."""

    per_question: int
    shared: int
    """The tokens of the prompt that come before the solution."""
    lengths: tuple[int, int]
    batch_size: int
    micro_batch_sizes: tuple[int, ...]
    """For TRL to try."""


_WORKLOADS = {
    "graded": Workload(4, 146, (200, 340), 64, (16, 32)),  # A sharing ratio of 1.68, as GSM8K's.
    "long": Workload(2, 150, (700, 1300), 32, (4, 8)),
}
_TINY = {"graded": Workload(4, 20, (34, 44), 8, (4,)), "long": Workload(2, 20, (90, 170), 4, (2,))}


def host() -> Findings:
    commit = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    described = subprocess.run(commit, capture_output=True).stdout if shutil.which("git") else b""
    yield {"commit": described.decode().strip() or None, "versions": smoke_test.library_versions()}
    yield smoke_test.this_machine()
    import torch

    if gpus():
        torch.ones(1, device="cuda").item()
    names = ", ".join(gpu.name for gpu in gpus()) or "No GPU, so everything is tiny"
    yield {"cuda": torch.version.cuda, "summary": names, "passed": True}


def tests() -> Findings:
    # Other files may import what this host lacks.
    files = [each for each in ROOT.glob("tests/**/test_*.py") if b"mark.cuda" in each.read_bytes()]
    options = ["-m", "cuda", "-v", "--tb=short", "--timeout=60", "--continue-on-collection-errors"]
    options += [f"-n{min(4, cores() // 4)}", "-pno:cacheprovider"]
    options += [f"--junitxml={(junit := Path('junit.xml').absolute())}"]
    done = subprocess.run([sys.executable, "-m", "pytest", *options, *sorted(files)], cwd=ROOT)
    passed, skipped, failures = 0, 0, {}
    for case in ElementTree.parse(junit).iter("testcase"):
        if faults := [*case.findall("failure"), *case.findall("error")]:
            failures[case.get("name")] = (faults[0].text or "")[-3000:]
        elif case.find("skipped") is None:
            passed += 1
        else:
            skipped += 1
    yield {
        "failures": failures,
        "summary": f"{passed} passed, {len(failures)} failed, {skipped} skipped",
        "passed": done.returncode == 0 and (passed > 0 or not gpus()),
    }


def doctor() -> Findings:
    command = [sys.executable, "-m", "sft", "doctor", "--train", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    found = json.loads(done.stdout)
    failed = [f"{e['name']}: {e['found']}" for e in found["checks"] if e["status"] == "failed"]
    yield found | {
        "summary": "; ".join(failed) or "No check failed",
        "passed": done.returncode == 0,
    }


def weights() -> Findings:
    """Random ones, for both workloads: in the shape of cot-verify's 7B where that fits."""
    from benchmarks.random_7b import CONFIG
    from sft_core.commands import random_model

    if gpus() and gpus()[0].memory > _MEMORY_FOR_THE_7B:
        CONFIG.save_pretrained(_MODEL / "config")
    else:
        smoke_test.write_small_config(_MODEL / "config", for_gpu=bool(gpus()))
    job = smoke_test.RandomModelJob(
        files=[_MODEL / "config/config.json"],
        dtype=precision_for(_recipe()),
        trust_remote_code=False,
        weights=_MODEL / "weights",
        tokenizer=_MODEL / "tokenizer",
    )
    random_model.write(job)
    size = sum(each.stat().st_size for each in job.weights.iterdir())
    config = json.loads(job.files[0].read_bytes())
    yield {"config": config, "summary": f"{size / 1e6:,.0f} MB in {job.dtype}", "passed": True}


def beside_trl(name: str) -> Findings:
    """Our training, and then TRL's on the same rows. A rate is that of the median step."""
    workload, here = (_WORKLOADS if gpus() else _TINY)[name], Path.cwd()
    model = {each: (_MODEL / each).resolve() for each in ("weights", "tokenizer")}
    if not model["tokenizer"].exists():
        yield {"summary": "The part `weights` did not finish", "passed": False}
        return
    recipe = _recipe(batch_size=workload.batch_size)
    _write_rows(rows := here / "rows", workload)
    with forking_from(fork_server()) as server:
        server.start()
        from benchmarks import trl_baseline as trl

        inputs = {"rows": rows, "holdout": rows, **model}
        trained = smoke_test.train_in(
            here / "sft", Home.default(), recipe, pin_model(recipe.model), inputs
        )
        timed = pairwise(trained.steps[_WARM_UP - 1 :])
        ours = _rates([(b.tokens - a.tokens) / (b.seconds - a.seconds) for a, b in timed])
        yield {
            "workload": workload._asdict(),
            "sft": ours | {"figures": trained.figures.as_figures()},
        }

        has_flash = bool(gpus()) and gpus()[0].capability >= AMPERE
        batching = trl.FLASH if has_flash else "grouped by length"
        ways = [trl.Variant(batching, size) for size in workload.micro_batch_sizes]
        job = trl.job_for(recipe, ways, _WARM_UP, _STEPS, rows=rows, **model)
        measured = trl.measure_in_worker(job, here / "trl")
    tried = [
        {"batching": way.batching, "micro_batch_size": way.micro_batch_size, **_rates(steps)}
        for way, steps in zip(ways, measured["step_rates"], strict=True)
    ]
    best = max(each["tokens_per_second"] for each in tried)
    ratio = round(ours["tokens_per_second"] / best, 2) if best else None
    path, fused_by = trained.figures.path, trained.figures.fused_by
    yield {
        "trl": {"liger": job.liger, "tried": tried, "peak_memory_bytes": measured["peak"]},
        "ratio": ratio,
        "summary": f"sft {ours['tokens_per_second']:,} tokens a second ({path} path, fused by "
        f"{fused_by}), TRL {f'{best:,}: {ratio} times' if best else 'out of memory'}",
        "passed": bool(best) and fused_by == ("liger" if job.liger else "sft"),
    }


def _rates(by_step: list[float]) -> dict[str, Any]:
    """There are no steps if memory ran out."""
    median = statistics.median(by_step or [0])
    return {"tokens_per_second": round(median), "by_step": list(map(round, by_step))}


def _recipe(**train: Any) -> Recipe:
    train |= {"max_steps": _STEPS, "processes": 1, "save_steps": None, "save_minutes": None}
    train |= {"extra": {"logging_steps": 1}, "deepspeed": smoke_test.LOW_LOSS_SCALE}
    model = str((_MODEL / "config").resolve())
    return resolve(Request(recipe="cot-verify", model=model, overrides={"train": train})).recipe


def _write_rows(folder: Path, workload: Workload) -> None:
    random = np.random.RandomState(0)
    with TokenWriter(folder, with_choices=False) as writer:
        for number in range(_STEPS * workload.batch_size):
            group, place = divmod(number, workload.per_question)
            if not place:
                question = random.randint(1, smoke_test.TOKENS, workload.shared).tolist()
            length = random.randint(*workload.lengths)
            ids = question + random.randint(1, smoke_test.TOKENS, length - len(question)).tolist()
            row = Masked(ids, [(length - _VERDICT, length)])
            writer.add(number, group, number % 2, Encoded([row], length - _VERDICT, [], False))


_PARTS: dict[str, Callable[[], Findings]] = {
    **{each.__name__: each for each in (host, tests, doctor, weights)},
    **{name: partial(beside_trl, name) for name in _WORKLOADS},
}

if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("sft_core").setLevel(logging.INFO)
    so_far: dict[str, Any] = {}
    for more in _PARTS[sys.argv[1]]():
        so_far |= more
        write_atomically(Path(FOUND), json.dumps(so_far))
