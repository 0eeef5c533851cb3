"""A whole run of a tiny model against a running server, beside one import of its libraries.

Every run is of a new recipe, on new rows and a new model, so it finds nothing cached. It trains
and is promoted. Then it runs again, fully cached. About 3 minutes on two cores.
"""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
import typer
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks import workloads
from benchmarks.data_steps import SFT, serving
from benchmarks.training import spread

_IMPORT = [sys.executable, "-c", "import deepspeed; from trl import SFTTrainer"]


def _recipe(folder: Path, seed: int) -> Path:
    random, tokenizer = Random(seed), AutoTokenizer.from_pretrained(workloads.SMALL_MODEL)
    labels = [random.random() < 0.5 for _ in range(600)]
    rows = [
        {"question": f"Case {seed}, {n}?", "solution": "good" if label else "bad", "label": label}
        for n, label in enumerate(labels)
    ]
    tokenizer = tokenizer.train_new_from_iterator([json.dumps(rows), "Yes No"], 400)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.1, **sizes
    )
    torch.manual_seed(seed)
    for part in (LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder / "base")
    settings = {
        "extends": "cot-verify",
        # In bfloat16, which some processors would get, not every seed's model learns.
        "model": {"name": str(folder / "base"), "dtype": "float32"},
        "data": {
            "path": str(workloads.write(folder / "rows.jsonl", rows)),
            "holdout": 0.25,
            "prompt_template": "{{ question }} {{ solution }}",
            "responses": ["No", "Yes"],
        },
        "lora": {"rank": 8, "alpha": 32, "dropout": 0, "modules": "all-linear"},
        "train": {"max_steps": 80, "batch_size": 8, "learning_rate": 0.01},
    }
    (file := folder / f"tiny-{seed}.yaml").write_text(json.dumps(settings))
    return file


def _timed(command: list[str], environment: dict[str, str]) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - started, done.stdout


def _report(what: str, ours: list[float], other: str, theirs: list[float]) -> None:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(f"{what}: {spread(ours, '.1f')} s; {other}: {spread(theirs, '.1f')} s")
    print(f"  ratio {spread(ratios, '.2f')}")


def main(
    rounds: int = 3,
    release: Annotated[
        Path | None, typer.Option(help="A checkout of an earlier version, to take turns with.")
    ] = None,
) -> None:
    times: dict[str, list[float]] = defaultdict(list)
    with TemporaryDirectory() as scratch, ExitStack() as servers:
        versions = {"sft": {"SFT_HOME": f"{scratch}/home"}}
        if release:
            versions["release"] = {
                "SFT_HOME": f"{scratch}/old",
                "PYTHONPATH": str(release.resolve()),
            }
        for environment in versions.values():
            servers.enter_context(serving(environment))
        for seed in range(rounds):
            command = [SFT, "run", str(_recipe(Path(scratch, str(seed)), seed)), "--json"]
            times["import"].append(_timed(_IMPORT, {})[0])
            for name, environment in versions.items():
                seconds, record = _timed(command, environment)
                times[name].append(seconds)
                steps = (f"{s['name']} {s['seconds']:.1f}" for s in json.loads(record)["steps"])
                print(f"{name}: {', '.join(steps)}", flush=True)
            for name, environment in [*versions.items()] * 2:
                times[f"{name}, cached"].append(_timed(command, environment)[0])
    _report("a whole run", times["sft"], "one import", times["import"])
    if release:
        _report("a whole run", times["sft"], "the release's", times["release"])
        _report("a cached run", times["sft, cached"], "the release's", times["release, cached"])
    else:
        print(f"a cached run: {spread(times['sft, cached'], '.1f')} s")


if __name__ == "__main__":
    typer.run(main)
