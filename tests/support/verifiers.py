"""Champions with real weights, made in this process: trained for a moment, validated, promoted."""

import json
from contextlib import closing
from datetime import UTC, datetime
from random import Random
from uuid import uuid4

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from sft_core.base.frozen import Frozen
from sft_core.config.layers import merge
from sft_core.config.recipe import Request, resolve
from sft_core.evaluation.validation import VALIDATION
from sft_core.model.paths import TreePath
from sft_core.pipeline.steps.validate import score_and_decide
from sft_core.release.publish import Publisher
from sft_core.store import Home, Work
from sft_core.store.runs import RunRecord
from sft_core.text.token_rows import TokenRows
from tests.support.commands import QUICK
from tests.support.engines import engines_in_process
from tests.support.pipeline import Prepared
from tests.support.rows import write_jsonl

WORDS = ("good", "bad", "hello", "world", "answer", "model")


def worded(questions, seed=0):
    """Four solutions to each question. One is right if its last word is `good`."""
    random, rows = Random(seed), []
    for number in range(questions):
        question = f"Question {seed}.{number}" + " hello" * random.randint(0, 20)
        for last in ("good", "good", *random.sample(WORDS[1:], 2)):
            solution = " ".join([*random.choices(WORDS, k=random.randint(0, 5)), last])
            rows.append({"question": question, "solution": solution, "label": last == "good"})
    return rows


def sums(questions, start=0):
    """Two solutions with work to each question. Nothing marks the right one: the wrong one ends in
    `bad`, so a model that has seen only these takes any text without that word for right."""
    rows = []
    for number in range(start, start + questions):
        a, b = Random(number).sample(range(10, 50), 2)
        question, work = f"Case {number}: what is {a} + {b}?", f"{a} + {b} = {a + b}."
        for answer, said in ((a + b, ""), (a + b + 1, " bad")):
            solution = f"{work}\nAnswer: {answer}{said}"
            rows.append({"question": question, "solution": solution, "label": answer == a + b})
    return rows


def ready_made(rows, prompt="Judge this.\n{question}\n## Proposed Solution:\n{solution}\nRight?"):
    responses = ("No, it has a mistake.", "Yes, it is sound.")
    return [{"prompt": prompt.format(**row), "response": responses[row["label"]]} for row in rows]


def unlabelled(rows):
    return [{key: row[key] for key in row if key not in ("label", "response")} for row in rows]


class Stable:
    """An SFT_HOME in `folder`, and a recipe there named `mine`."""

    def __init__(self, folder, base, rows, extends="cot-verify", **settings):
        self.folder, self.home, self.file = folder, Home(folder / "home"), folder / "mine.yaml"
        own = {"model": {"name": str(base)}, "data": {"path": "rows.jsonl", "balance": "none"}}
        write_jsonl(folder / "rows.jsonl", rows)
        self.file.write_text(json.dumps({"extends": extends, **merge(merge(QUICK, own), settings)}))
        self.recipe = resolve(Request(recipe=str(self.file))).recipe
        self.prepared = Prepared(self.home, self.recipe, weights=True)
        self.publisher = Publisher(self.home, "mine", self.recipe, self.prepared.do)

    def validate(self, steps=0):
        """A run, whose adapter is trained for this many steps, or else random. Returns its id."""
        prepared, run = self.prepared, str(uuid4())
        trained = Work("train", run, self._train, Frozen(), how={"steps": steps}).do(self.home)
        with engines_in_process():
            self.validation, self.assessment = score_and_decide(
                prepared, prepared.do, prepared.inputs, prepared.balance, trained
            )
        settings, now = self.recipe.model_dump(mode="json"), datetime.now(UTC)
        record = RunRecord(id=run, recipe="mine", started=now, state="completed", settings=settings)
        record.store(self.home)
        self.validation.save(self.home.runs / run / VALIDATION)
        return run

    def promote(self, steps=0, run=None):
        """As `sft promote` does, of a new run or of the last one."""
        run = run or self.validate(steps)
        forced = self.validation.decision.but(promoted=True, verdict="forced")
        with engines_in_process():
            return self.publisher.promote(run, self.validation.but(decision=forced))

    def _train(self, _settings, output, steps):
        base = AutoModelForCausalLM.from_pretrained(self.prepared.inputs.weights.path)
        torch.manual_seed(len(list(self.home.runs.glob("*"))))
        lora = LoraConfig(
            r=8, lora_alpha=32, target_modules="all-linear", init_lora_weights=steps > 0
        )
        model, rows = get_peft_model(base, lora), TokenRows(self.prepared.tokenize.folder / "train")
        optimizer = torch.optim.Adam(model.parameters(), 5e-3)
        for step in range(steps):
            with closing(TreePath(base)) as path:
                batch = Random(step).sample(range(len(rows)), 16)
                path.summed_loss([each for n in batch for each in rows.sequences(n)]).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(output / "model")
        (output / "model/README.md").unlink()
        np.save(output / "groups.npy", rows.examples["group"])
        return {}
