"""What `train.incremental` saves, and what it costs in accuracy. Both tasks are toys.

`nights` runs a tiny model through twenty nights, in about 5 minutes a seed on one core. `demo` runs
the demo's model through two, in about 4 on two cores.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from itertools import islice, product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

import sft
import sft.tasks
from benchmarks import workloads
from benchmarks.data_steps import serving
from sft_core.data.demo import solutions
from sft_core.pipeline import modes
from sft_core.pipeline.preloading import preloading_for_training
from sft_core.store.runs import RunRecord

app = typer.Typer()

_QUESTIONS, _GROWTH, _EXAM = 4000, 0.02, 1000
_FIRST_KINDS, _FILLERS = 20, 30
_WORDS = ["".join(letters) for letters in product("bdfgklmnprst", "aeiou", "lnrs", "ao")]
_RECIPE: dict[str, Any] = {
    "extends": "cot-verify",
    "model": {"name": "./model", "dtype": "float32"},
    "data": {
        "path": "data",
        "holdout": 0.25,
        "prompt_template": "{{ question }} {{ solution }}",
        "responses": ["No", "Yes"],
        "train_on": "choice",
    },
    "lora": {"rank": 16, "alpha": 32, "dropout": 0, "modules": "all-linear"},
    "train": {"incremental": True, "epochs": 3, "batch_size": 16, "learning_rate": 3e-3},
}


def _questions(random: Random, count: int, kinds: range) -> Iterator[dict[str, Any]]:
    """Each kind has a word that marks a right solution and one that marks a wrong one, somewhere
    among filler. So no row says anything about the words of another kind."""
    fillers = _WORDS[:_FILLERS]
    for _ in range(count):
        question, kind = " ".join(random.choices(fillers, k=6)), random.choice(kinds)
        for label in (False, True):
            words = random.choices(fillers, k=2)
            words.insert(random.randrange(3), _WORDS[_FILLERS + 2 * kind + label])
            yield {"question": question, "solution": " ".join(words), "label": label}


def _save_model(folder: Path, kinds: int, seed: int) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = ["<end>", "<other>", "No", "Yes", *_WORDS[: _FILLERS + 2 * kinds]]
    by_word = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<other>"))
    by_word.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=by_word, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(words), num_hidden_layers=2, initializer_range=0.1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


@contextmanager
def _project() -> Iterator[None]:
    """An empty folder to work in, with a store and a server of its own."""
    with TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["SFT_HOME"] = str(Path(scratch, "home"))
        Path("data").mkdir()
        with serving(), sft.tasks.server():
            yield


def _night(recipe: str, **options: Any) -> RunRecord:
    run = sft.run(recipe, **options)
    if run.error:
        raise SystemExit(run.error)
    return run


def _tokens(run: RunRecord) -> int:
    refused = run.refused_increment
    return run.training["tokens"] + (refused.figures["tokens"] if refused else 0)


@app.command()
def nights(
    seed: int = 1,
    count: int = 20,
    span: Annotated[int, typer.Option(help="The nights that add rows of one new kind.")] = 4,
    replay: Annotated[float | None, typer.Option(help="train.replay")] = None,
    rate: Annotated[float, typer.Option(help="Of the recipe's learning rate.")] = modes.PEAK_RATE,
    gate: Annotated[bool, typer.Option(help="Without it, every increment is promoted.")] = True,
) -> None:
    """Each night adds 2%, all of a new kind."""
    modes.PEAK_RATE = rate
    settings = {} if replay is None else {"train.replay": replay}
    settings |= {} if gate else {"gate.tolerance": 1}
    # One seed to a process: after several servers, Prefect's client hangs at exit.
    with preloading_for_training(), _project():
        _run_nights(seed, count, span, settings | {"train.seed": seed})


def _run_nights(seed: int, count: int, span: int, settings: dict[str, Any]) -> None:
    random, size, runs = Random(seed), 0, []
    kinds = _FIRST_KINDS + math.ceil(count / span)
    _save_model(Path("model"), kinds, seed)
    Path(recipe := "nightly.yaml").write_text(json.dumps(_RECIPE))
    for night in range(1 + count):
        added, kind = round(_GROWTH * size), _FIRST_KINDS + (night - 1) // span
        rows = _questions(random, added or _QUESTIONS, range(kind if night else 0, kind + 1))
        workloads.write(Path(f"data/{night:02}.jsonl"), rows)
        runs.append(_night(recipe, overrides=settings))
        size += added or _QUESTIONS
        typer.echo(f"Night {night}: {runs[-1].training['mode']}, {runs[-1].outcome}", err=True)

    spent, retraining = sum(map(_tokens, runs)), sum(run.training["full_tokens"] for run in runs)
    full = sum(run.training["mode"] == "full" for run in runs)
    promoted = sum(run.champion_moved for run in runs)
    print(
        f"Seed {seed}: of {len(runs)} nights, {full} trained in full and {promoted} were promoted"
    )
    print(f"  {spent:,} tokens, or {spent / retraining:.1%} of the {retraining:,} of retraining")
    fresh = _night(recipe, until="validate", overrides=settings | {"train.incremental": False})
    for name, own in (("old", range(_FIRST_KINDS)), ("new", range(_FIRST_KINDS, kinds))):
        exam = workloads.write(Path(f"{name}.jsonl"), _questions(random, _EXAM, own))
        found = sft.evaluate(recipe, on=exam, against=fresh.id, unseen=True).differences
        [gain] = (each for each in found if each.metric == "accuracy")
        print(
            f"  {name} kinds: the champion {gain.value:.3f}, from nothing {gain.reference:.3f}, "
            f"gain {gain.difference:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})",
            flush=True,
        )


@app.command()
def demo() -> None:
    """The second night adds 5%."""
    overrides = {"train.incremental": True, "data.holdout": 0.25, "validation.max_rows": None}
    seconds = []
    with _project():
        for night, rows in enumerate((solutions(Random(0)), islice(solutions(Random(1)), 150))):
            workloads.write(Path(f"data/{night}.jsonl"), rows)
            run = _night("cot-verify", demo=True, data="data", overrides=overrides)
            steps, own = {step.name: step for step in run.steps}, run.training
            seconds.append(
                (own["train_seconds"], steps["train"].seconds, steps["validate"].seconds)
            )
            print(f"Night {night + 1}: {own['mode']}, {_tokens(run):,} tokens in {own['dtype']}")
            print(
                f"  {run.gate and run.gate.reason}\n  scored: {steps['validate'].figures['scored']}"
            )
    for what, first, second in zip(("training", "train step", "validate"), *seconds, strict=True):
        print(f"{what}: {first:.1f} s, and then {second:.1f} s; {second / first:.0%}")


if __name__ == "__main__":
    app()
