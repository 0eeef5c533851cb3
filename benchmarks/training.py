"""Our train step beside TRL's trainers at their best: same rows, model, LoRA, dtype and batch.

On a CPU this takes about 80 minutes on two cores, with SmolLM2-135M. On a GPU it takes about 10,
with random weights in the shape of the 7B recipe's model, and needs 80 GB.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from benchmarks import workloads
from benchmarks.data_steps import SFT
from sft_core.config.layers import merge
from sft_core.host.hardware import AMPERE, gpus
from sft_core.store.home import Home
from sft_core.store.outputs import Figures
from sft_core.training.stats import TrainingStats, history_of

if TYPE_CHECKING:
    from benchmarks.trl_baseline import Variant

_ROOT = Path(__file__).parent.parent
_WARM_UP = 2
_WINDOW = 128
_PAIRS = ("pairs", "long-prompts")


@dataclass(frozen=True)
class Workload:
    name: str
    file: Path
    batch_size: int
    steps: int
    micro_batch_sizes: tuple[int, ...]
    """For TRL to try."""
    data: dict[str, Any]

    @property
    def has_pairs(self) -> bool:
        return self.name in _PAIRS


class Timed(NamedTuple):
    stats: TrainingStats
    rate: float
    """Tokens a second, after the warm-up."""


class Contest:
    def __init__(self, home: Home, model: str, workload: Workload) -> None:
        self._home, self._model, self._workload = home, model, workload
        self._overrides = {
            "objective": "preference" if workload.has_pairs else None,
            "data": {
                "max_rows": workload.batch_size * workload.steps,
                "balance": "none",
                "holdout": 0.1,
            }
            | workload.data,
            "lora": {} if gpus() else {"rank": 16, "alpha": 32, "dropout": 0},
            "train": {
                "epochs": 1,
                "batch_size": workload.batch_size,
                "processes": 1,
                "save_steps": None,
                "save_minutes": None,
                "extra": {"logging_steps": 1},
            },
        }
        self._recipe = workloads.recipe_for(workload.file, model, **self._overrides)
        steps = workloads.steps_of(home, self._recipe)
        self._inputs, self._tokens = steps["download"], steps["tokenize"]

    def ours(self, micro_batch_size: int | None = None) -> Timed:
        overrides = merge(self._overrides, {"train": {"micro_batch_size": micro_batch_size}})
        recipe = workloads.recipe_for(self._workload.file, self._model, **overrides)
        trained = workloads.steps_of(self._home, recipe)["train"]
        marks = [point for point in history_of(trained.folder) if point.loss is not None]
        shutil.rmtree(trained.folder)  # Or the next round would be cached.
        first, last = marks[_WARM_UP - 1], marks[-1]
        rate = (last.tokens - first.tokens) / (last.seconds - first.seconds)
        return Timed(TrainingStats.of(trained), rate)

    def peak_of(self, release: Path) -> int:
        """The peak memory of the same training by an earlier version, through its `sft run`."""
        recipe = self._home.root / "released.yaml"
        recipe.write_text(json.dumps({"extends": "cot-verify"} | self._overrides))
        command = [SFT, "run", str(recipe), "--model", self._model, "--until", "train", "--json"]
        command += ["--data", str(self._workload.file)]
        own = {"PYTHONPATH": str(release.resolve()), "SFT_HOME": str(self._home.root / "released")}
        done = subprocess.run(command, env=os.environ | own, capture_output=True, check=True)
        [trained] = (s for s in json.loads(done.stdout)["steps"] if s["name"] == "train")
        return TrainingStats(**trained["figures"]).peak_memory_bytes

    def trl(self, variants: list["Variant"], steps: int = -1) -> Figures:
        from benchmarks.trl_baseline import job_for, measure_in_worker

        folders = {"weights": self._inputs.weights.path, "tokenizer": self._inputs.tokenizer.path}
        folders["rows"] = self._tokens.folder / "train"
        job = job_for(self._recipe, variants, _WARM_UP, steps, **folders)
        return measure_in_worker(job, self._home.root / "trl")


def compare(contest: Contest, workload: Workload, rounds: int, release: Path | None) -> None:
    from benchmarks.trl_baseline import variants

    print(f"\n{workload.name}: {workload.steps} steps of {workload.batch_size} rows", flush=True)
    has_flash = bool(gpus()) and gpus()[0].capability >= AMPERE
    ways = variants(workload.micro_batch_sizes, bool(gpus()), has_flash)
    if workload.has_pairs:
        ways = [each for each in ways if "padding-free" not in each.batching]
    tried = dict(zip(ways, contest.trl(ways, steps=_WARM_UP + 1)["rates"], strict=True))
    for (batching, size, cudnn), rate in tried.items():
        how = f"{batching}, micro-batch {size}" + ", without cuDNN" * (not cudnn)
        print(f"  TRL {how}: {f'{rate:,.0f}' if rate else 'out of memory'}")
    best = max(tried, key=tried.__getitem__)

    pairs = [(contest.ours(), contest.trl([best])) for _ in range(rounds)]
    (ours, _), theirs = pairs[-1]
    print(f"  TRL at its best   {spread([trl['rates'][0] for _, trl in pairs], ',.0f')} tokens/s")
    print(f"  sft               {spread([sft.rate for sft, _ in pairs], ',.0f')} tokens/s")
    ratios = [sft.rate / trl["rates"][0] for sft, trl in pairs]
    print(f"  ratio             {spread(ratios, '.2f')}")
    print(f"  {ours.path} path, {ours.dtype}, sharing {ours.sharing_ratio:.2f}", flush=True)
    if workload.name == "window":
        return
    if release:
        print(f"  peak memory of the release: {contest.peak_of(release) / 1e9:.2f} GB")
    equal = contest.ours(micro_batch_size=best[1])
    print(
        f"  peak memory at micro-batch {best[1]}: TRL {theirs['peak'] / 1e9:.2f} GB, "
        f"sft {equal.stats.peak_memory_bytes / 1e9:.2f} GB at {equal.rate:,.0f} tokens/s; "
        f"sft left to choose, {ours.peak_memory_bytes / 1e9:.2f} GB",
        flush=True,
    )


def spread(values: list[float], style: str) -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def main(
    graded: Annotated[
        Path | None, typer.Option(help="GSM8K's graded solutions: question, solution, label.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="graded, window, long, chat, pairs or long-prompts.")
    ] = None,
    rounds: int = 3,
    release: Annotated[
        Path | None, typer.Option(help="A checkout of an earlier version, to compare memory with.")
    ] = None,
    model: str = workloads.SMALL_MODEL,
) -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if gpus():
            script = [sys.executable, "-m", "benchmarks.random_7b", model, str(folder / "7b")]
            subprocess.run(script, check=True, cwd=_ROOT)
            model = str(folder / "7b")
        windowed = str(workloads.with_window(model, folder / "windowed", _WINDOW))
        long = workloads.write(folder / "long.jsonl", workloads.long_solutions(1000))
        chat = workloads.write(folder / "chat.jsonl", workloads.conversations(1000))
        # The batch size, the number of steps, and TRL's micro-batch sizes.
        sizes: dict[str, tuple[int, int, tuple[int, ...]]] = (
            {"graded": (64, 6, (16, 32)), "long": (32, 5, (4, 8)), "chat": (64, 5, (4, 8))}
            if gpus()
            else {"graded": (8, 6, (1, 4)), "long": (2, 6, (1, 2)), "chat": (4, 6, (1, 4))}
        )
        sizes["window"] = sizes["graded"]
        sizes |= dict.fromkeys(_PAIRS, (32, 6, (4, 8, 16)) if gpus() else (4, 6, (1, 2, 4)))
        files = {"graded": graded, "window": graded, "long": long, "chat": chat}
        files["pairs"] = graded and workloads.write(
            folder / "pairs.jsonl", workloads.pairs_of(graded)
        )
        files["long-prompts"] = workloads.write(
            folder / "prompts.jsonl", workloads.long_prompts(500)
        )
        for name, file in files.items():
            if only and name not in only:
                continue
            if file is None:
                print(f"{name}: skipped, as no file was given with --graded")
                continue
            workload = Workload(
                name, file.resolve(), *sizes[name], {"verdict": name not in ("chat", *_PAIRS)}
            )
            contest = Contest(
                Home(folder / "home"), windowed if name == "window" else model, workload
            )
            compare(contest, workload, rounds, release if name == "graded" else None)


if __name__ == "__main__":
    typer.run(main)
