"""What the data steps cost when a file is added, and what counting the overlap adds to them.

About 25 minutes on two cores, and 20 GB of disk.
"""

import json
import os
import subprocess
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from benchmarks import workloads
from benchmarks.data_steps import SFT, DataSteps, run_data_steps, serving
from sft_core.base.digests import file_digest
from sft_core.store.outputs import MANIFEST

_FILES, _ADDED_ROWS = 100, 100


def _run(home: Path, data: Path, *options: str) -> DataSteps:
    os.environ["SFT_HOME"] = str(home)
    # The tokenizer is fetched beforehand, since that fixed cost would flatter every ratio.
    preview = [SFT, "preview", "cot-verify", "--model", workloads.SMALL_MODEL, "--data", str(data)]
    subprocess.run([*preview, "--json", "--rows", "1"], capture_output=True, check=True)
    with serving():
        return run_data_steps(data, *options)


def _contents(run: DataSteps) -> dict[Any, str]:
    return {
        (step["name"], file.relative_to(step["output"])): file_digest(file)
        for step in run.steps
        for file in Path(step["output"]).rglob("*")
        if file.is_file() and file.name != MANIFEST
    }


def added_file(folder: Path, rows: int, against_fresh: bool) -> None:
    (data := folder / "data").mkdir()
    solutions = workloads.word_problems(rows + _ADDED_ROWS, per_question=4)
    for number in range(_FILES):
        workloads.write(data / f"{number:03}.jsonl", islice(solutions, rows // _FILES))
    first = _run(folder / "home", data)
    print(f"{rows:,} rows in {_FILES} files: {first}", flush=True)
    workloads.write(data / "050b.jsonl", solutions)  # In the middle, so that later rows move.
    second = _run(folder / "home", data)
    print(f"with {_ADDED_ROWS} more: {second}; {second.seconds / first.seconds:.1%}", flush=True)
    if against_fresh:
        ours, fresh = _contents(second), _contents(_run(folder / "fresh", data))
        print(f"its {len(ours)} files {'equal' if ours == fresh else 'DIFFER FROM'} a fresh run's")


def overlap(folder: Path, rows: int = 300_000, questions: int = 5_000, planted: int = 100) -> None:
    """Each row has a question of its own, which is the most work."""
    data = workloads.write(folder / "data.jsonl", workloads.word_problems(rows, per_question=1))
    exam = [
        *workloads.word_problems(planted, per_question=1),
        *workloads.word_problems(questions - planted, per_question=1, seed=1),
    ]
    sets = json.dumps({"exam": str(workloads.write(folder / "exam.jsonl", exam))})
    without = _run(folder / "without", data)
    counted = _run(folder / "with", data, "--set", f"validation.sets={sets}")
    [found] = counted.record["data"]["overlap"]
    print(f"{rows:,} rows: {without}\nagainst {questions:,} questions: {counted}")
    print(
        f"{counted.seconds / without.seconds - 1:+.1%}; "
        f"{found['in_data']} questions found, {planted} planted",
        flush=True,
    )


def main(
    only: Annotated[list[str] | None, typer.Option(help="added, overlap or memory.")] = None,
) -> None:
    for part in only or ("added", "overlap", "memory"):
        with TemporaryDirectory() as scratch:
            if part == "overlap":
                overlap(Path(scratch))
            else:
                rows = 200_000 if part == "added" else 2_000_000
                added_file(Path(scratch), rows, against_fresh=part == "added")


if __name__ == "__main__":
    typer.run(main)
