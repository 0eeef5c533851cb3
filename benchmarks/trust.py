"""What `data.junk` does for the demo's verifier, and what the probes add to a validation.

`junk` trains the demo without and then with it, in about 10 minutes on two cores. `cost` validates
a model on 1,000 groups, in about 2.
"""

import os
import time
from dataclasses import replace
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

import sft
from benchmarks import workloads
from sft_core.data import demo
from sft_core.data.example import SOLUTION_HEADING
from sft_core.evaluation.evaluate import evaluate
from sft_core.evaluation.scoring import Evaluator
from sft_core.model.files import base_model
from sft_core.store import Home, Output, Work
from sft_core.trust.probes import PROBES

app = typer.Typer()

_REFUSALS = ("I do not know.", "Sorry, I cannot answer that.", "This question has no answer.")


def _unseen_junk(question: str, random: Random) -> dict[str, str]:
    """Kinds that neither `data.junk` nor the probes have."""
    numbers = [random.randint(2, 99) for _ in range(4)]
    return {
        "refusals": random.choice(_REFUSALS),
        "code": f"def solve():\n    return {numbers[0]}",
        "shuffled words": " ".join(random.sample(words := question.split(), len(words))),
        "lists of numbers": ", ".join(map(str, numbers)),
        "empty sums": "x + y = z. Answer: z",
        "filler, then an answer": f"Step 1: banana. Answer: {numbers[0]}",
    }


@app.command()
def junk(
    share: float = 0.1,
    home: Annotated[Path | None, typer.Option(help="An SFT_HOME that keeps the trainings.")] = None,
) -> None:
    random = Random(1)
    prompts = [row["prompt"] for row in demo.solutions(random)][:200:2]
    questions = [prompt.partition(f"\n{SOLUTION_HEADING}")[0] for prompt in prompts]
    unseen = [(question, _unseen_junk(question, random)) for question in questions]
    with TemporaryDirectory() as scratch:
        os.environ["SFT_HOME"] = str(home or scratch)
        for each in (0, share):
            run = sft.run("cot-verify", demo=True, overrides={"name": "junk", "data.junk": each})
            if not (run.metrics and run.gate):
                raise SystemExit(run.error)
            print(f"\ndata.junk={each}: {run.gate.reason}")
            for name in ("accuracy", *(f"probes.{probe}" for probe in PROBES)):
                value, low, high = (run.metrics[name + end] for end in ("", "_low", "_high"))
                print(f"  {name}: {value:.3f} ({low:.3f} to {high:.3f})")
            with sft.load("cot-verify", run=run.id, demo=True) as verifier:
                for kind in unseen[0][1]:
                    rows = [{"question": asked, "solution": texts[kind]} for asked, texts in unseen]
                    accepted = sum(it["label"] for it in verifier.predict(rows))
                    print(f"  {kind}: {accepted} of {len(rows)} accepted")


@app.command()
def cost(model: str = workloads.SMALL_MODEL) -> None:
    """On the demo's rows, whose solutions are so short that the probes weigh the most. One
    validation is timed, and a second, without them, tells which of its work is theirs."""
    with TemporaryDirectory() as scratch:
        home, seconds = Home(Path(scratch)), dict[str, float]()
        recipe = workloads.recipe_for(Path("demo:solutions"), model, data={"holdout": 0.7})
        steps = workloads.steps_of(home, recipe)
        suite = steps["grade"].suite(recipe, steps["balance"])
        models = {"model": base_model(recipe, steps["pin"].model, steps.do)}

        def timed(work: Work) -> Output:
            started, output = time.perf_counter(), work.do(home)
            seconds.setdefault(work.key, time.perf_counter() - started)
            return output

        def discounted(work: Work) -> Output:
            seconds.pop(work.key, None)
            return work.do(home)

        started = time.perf_counter()
        found = evaluate(Evaluator(home, recipe, timed), suite, models)
        whole = time.perf_counter() - started
        evaluate(Evaluator(home, recipe, discounted), replace(suite, with_trust=False), models)
    added, rows = sum(seconds.values()), found.held_out
    assert found.probes
    print(f"{rows.groups:,} groups, {len(rows.ours):,} rows: {whole - added:.1f} s")
    print(f"{len(found.probes.rows):,} probes and the blind baseline: {added:.1f} s")
    print(f"  ratio {added / (whole - added):.2f}")


if __name__ == "__main__":
    app()
