"""The data steps beside the bare tokenizer, their growth with the data, and the time to start.

About 15 minutes on two cores, and 10 GB of disk.
"""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from tokenizers import Tokenizer

from benchmarks import workloads
from benchmarks.data_steps import SFT, run_data_steps, serving
from sft_core.data.tables import read_blocks, rows_in
from sft_core.host.processes import collect_garbage_rarely
from sft_core.store.home import Home
from sft_core.text.rendering import Rendered

_EVERY_ROW = {"balance": "none"}


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _repeated(graded: Path) -> Iterator[dict[str, Any]]:
    """The file over and over, numbered so that no row is a repeat."""
    rows = list(map(json.loads, graded.read_bytes().splitlines()))
    for copy in count():
        yield from (row | {"question": f"{copy}. {row['question']}"} for row in rows)


def text_steps(folder: Path, graded: Path, rounds: int, rows: int = 150_000) -> None:
    data = workloads.write(folder / "short.jsonl", islice(_repeated(graded), rows))
    recipe = workloads.recipe_for(data, workloads.SMALL_MODEL, data=_EVERY_ROW)
    home = Home(folder / "text")
    steps = workloads.steps_of(home, recipe, until="tokenize")
    earlier = {name: steps[name] for name in ("pin", "download", "balance")}
    tokenizer = steps["download"].tokenizer
    bare = Tokenizer.from_file(str(tokenizer.path / "tokenizer.json"))

    for number in range(rounds):
        fresh, started = Home(folder / f"round-{number}"), time.perf_counter()
        steps = workloads.steps_of(fresh, recipe, **earlier)
        text, _ = steps["template"].part("rows"), steps["tokenize"]
        ours = time.perf_counter() - started
        blocks = [
            [Rendered.model_validate_json(row.body).passages[0].text for row in rows_in(block)]
            for table in text.path.iterdir()
            for _, block in read_blocks(table)
        ]
        limit = sum(_seconds(partial(bare.encode_batch_fast, block)) for block in blocks)
        done = sum(map(len, blocks))
        print(
            f"template + tokenize, {done:,} rows: {done / ours:,.0f} rows/s; the bare tokenizer "
            f"{done / limit:,.0f}; {limit / ours:.0%}",
            flush=True,
        )


def growth(folder: Path, rows: int = 340_000) -> None:
    times = []
    for size in (rows // 10, rows):
        data = workloads.write(folder / "long.jsonl", workloads.long_solutions(size))
        run = run_data_steps(data)
        times.append(run.seconds)
        tokens = run.steps[-1]["figures"]["tokens"]
        print(f"data steps, {size:,} rows, {tokens:,} tokens: {run}", flush=True)
    print(f"ten times the rows take {times[1] / times[0]:.1f} times as long")


def start_up() -> None:
    # With too few steps to be promoted, the run still reads its scores and asks the gate.
    short = ["--set", "train.max_steps=2", "--set", "validation.max_rows=80"]
    for name, command in (
        ("a fully cached run", ["run", "cot-verify", "--demo", *short]),
        ("sft --help", ["--help"]),
    ):
        call = partial(subprocess.run, [SFT, *command], capture_output=True, text=True)
        if (first := call()).returncode not in (0, 3):
            raise SystemExit(first.stderr)
        times = [_seconds(call) for _ in range(5)]
        print(
            f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})",
            flush=True,
        )


def main(
    graded: Annotated[Path | None, typer.Option(help="GSM8K's graded solutions.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="text, start or growth.")] = None,
    rounds: int = 3,
) -> None:
    collect_garbage_rarely()  # As the `sft` command does.
    parts = set(only or ("text", "start", "growth"))
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "text" in parts and graded:
            text_steps(folder, graded, rounds)
        elif "text" in parts:
            print("template + tokenize: skipped, as no file was given with --graded")
        if parts == {"text"}:
            return
        os.environ["SFT_HOME"] = str(folder / "home")
        with serving():
            start_up()  # It also fetches the tokenizer, whose fixed cost would flatter the growth.
            if "growth" in parts:
                growth(folder)


if __name__ == "__main__":
    typer.run(main)
