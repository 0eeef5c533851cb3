"""A loaded verifier beside a padded transformers loop, its server beside it, and a warm call beside
a cold one. About 20 minutes on two cores."""

import asyncio
import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NamedTuple

import aiohttp
import torch
import typer
from jinja2 import Template
from peft import AutoPeftModelForCausalLM
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import sft
from benchmarks import workloads
from benchmarks.data_steps import SFT
from benchmarks.training import spread
from sft_core.config.layers import merge
from sft_core.config.settings.data import VERIFIER_PROMPT
from sft_core.host.hardware import precision_for

Rows = list[dict[str, Any]]

_CLIENTS = 32
_BATCH_SIZES = (32, 64, 128) if torch.cuda.is_available() else (1, 4, 8, 16)


class Trained(NamedTuple):
    recipe: Path
    run: str
    adapter: Path


class PaddedLoop:
    """What a careful engineer would write: the adapter merged, rows sorted by length so that there
    is little padding, no cache, and logits at the last position alone."""

    def __init__(self, adapter: Path, base: str, dtype: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(base, padding_side="left")
        model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=dtype, device_map="auto")
        self._model = model.merge_and_unload().eval()
        self._choices = [self._tokenizer.encode(word)[0] for word in ("No", "Yes")]
        self._prompt = Template(VERIFIER_PROMPT)

    @torch.inference_mode()
    def scores(self, rows: Rows, batch_size: int) -> list[float]:
        turns = [[{"role": "user", "content": self._prompt.render(row)}] for row in rows]
        ids = self._tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        found: dict[int, float] = {}
        for start in range(0, len(order), batch_size):
            own = order[start : start + batch_size]
            batch = self._tokenizer.pad({"input_ids": [ids[i] for i in own]}, return_tensors="pt")
            batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
            output = self._model(**batch.to(self._model.device), logits_to_keep=1, use_cache=False)
            chances = output.logits[:, -1, self._choices].float().softmax(-1)[:, 1]
            found.update(zip(own, chances.tolist(), strict=True))
        return [found[index] for index in range(len(rows))]


def _sample(graded: Path, count: int) -> Rows:
    """Seeded, and of whole questions, so that the rows share as much as those of the file do."""
    by_question: dict[str, Rows] = {}
    for row in map(json.loads, graded.read_bytes().splitlines()):
        unlabelled = {key: row[key] for key in ("question", "solution")}
        by_question.setdefault(row["question"], []).append(unlabelled)
    questions = Random(0).sample(list(by_question.values()), len(by_question))
    return [row for rows in questions for row in rows][:count]


def train_briefly(
    folder: Path, name: str, model: str, data: Path, more: dict[str, Any] | None = None
) -> Trained:
    """Two steps are enough, as speed does not depend on the weights."""
    settings = {
        "extends": "cot-verify",
        "model": {"name": model},
        "data": {"path": str(data)},
        "lora": {"rank": 16, "alpha": 32},
        "train": {"max_steps": 2, "batch_size": 4, "learning_rate": 1e-3, "processes": 1},
        "validation": {"max_rows": 8},
    }
    (recipe := folder / f"{name}.yaml").write_text(json.dumps(merge(settings, more or {})))
    command = [str(SFT), "run", str(recipe), "--until", "validate", "--json"]
    record = json.loads(subprocess.run(command, capture_output=True).stdout)
    if record["error"]:
        raise SystemExit(record["error"])
    return Trained(recipe, record["id"], Path(record["model"]))


@contextmanager
def _served(model: Trained) -> Iterator[str]:
    command = [str(SFT), "serve-model", str(model.recipe), "--run", model.run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = (re.search(r"http://\S+", line) for line in server.stderr or ())
            yield next(filter(None, lines))[0]
        finally:
            server.terminate()


async def _one_by_one(url: str, rows: Rows) -> list[float]:
    """Each client sends the next row that none has taken, and waits for its score."""
    waiting, found = enumerate(rows), {}

    async def client() -> None:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            for index, row in waiting:
                async with session.post(f"{url}/v1/predict", json={"rows": [row]}) as reply:
                    found[index] = (await reply.json())["predictions"][0]["score"]

    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return [found[index] for index in range(len(rows))]


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def throughput(folder: Path, graded: Path, count: int, rounds: int) -> None:
    rows = _sample(graded, count)
    model = train_briefly(folder, "small", workloads.SMALL_MODEL, graded)
    dtype = precision_for(workloads.recipe_for(graded, workloads.SMALL_MODEL))
    loop = PaddedLoop(model.adapter, workloads.SMALL_MODEL, dtype)
    loop.scores(rows[:8], 8)
    tried = {size: timed(partial(loop.scores, rows, size))[0] for size in _BATCH_SIZES}
    for size, seconds in tried.items():
        print(f"  the loop, in batches of {size}: {len(rows) / seconds:.2f} rows/s", flush=True)

    with sft.load(model.recipe, run=model.run) as verifier, _served(model) as url:
        ways: dict[str, Callable[[Rows], list[float]]] = {
            "loop": partial(loop.scores, batch_size=min(tried, key=tried.__getitem__)),
            "loaded": lambda some: [each["score"] for each in verifier.predict(some)],
            "server": lambda some: asyncio.run(_one_by_one(url, some)),
        }
        for way in ways.values():
            way(rows[:8])
        results = [{n: timed(partial(way, rows)) for n, way in ways.items()} for _ in range(rounds)]

    print(f"{len(rows)} rows, in {dtype}")
    for name in ways:
        rates = [len(rows) / each[name][0] for each in results]
        pairs = zip(results[0][name][1], results[0]["loaded"][1], strict=True)
        apart = max(abs(own - loaded) for own, loaded in pairs)
        print(f"  {name:8}{spread(rates, '.2f')} rows/s; scores within {apart:.0e} of loaded")
    for name, other in (("loaded", "loop"), ("server", "loaded")):
        ratios = [each[other][0] / each[name][0] for each in results]
        print(f"  {name} / {other}: {spread(ratios, '.2f')}", flush=True)


def latency(folder: Path, graded: Path, rounds: int) -> None:
    sizes = {"hidden_size": 72, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 8}
    config = AutoConfig.from_pretrained(workloads.SMALL_MODEL, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(base := folder / "tiny")
    AutoTokenizer.from_pretrained(workloads.SMALL_MODEL).save_pretrained(base)
    model = train_briefly(folder, "tiny", str(base), graded)
    rows = _sample(graded, 200)

    loading_each_time = partial(sft.predict, model.recipe, rows[:1], run=model.run)
    cold = [timed(loading_each_time)[0] for _ in range(rounds)]
    with sft.load(model.recipe, run=model.run) as verifier:
        warm = [timed(partial(verifier.predict, [row]))[0] for row in rows]
    print(f"one row on a tiny model: cold {spread(cold, '.2f')} s, warm {spread(warm, '.4f')} s")
    print(f"  cold / warm: {statistics.median(cold) / statistics.median(warm):,.0f}", flush=True)


def main(
    graded: Annotated[Path | None, typer.Option(help="GSM8K's graded solutions.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="throughput or latency.")] = None,
    rows: int = 192,
    rounds: int = 3,
) -> None:
    if not graded:
        print("serving: skipped, as no file was given with --graded")
        return
    with TemporaryDirectory() as scratch:
        os.environ["SFT_HOME"] = str(Path(scratch, "home"))
        if not only or "throughput" in only:
            throughput(Path(scratch), graded.resolve(), rows, rounds)
        if not only or "latency" in only:
            latency(Path(scratch), graded.resolve(), rounds)


if __name__ == "__main__":
    typer.run(main)
