"""`score_steps` on a search's beams, beside a padded transformers pass over each of them. About
5 minutes on two cores."""

import os
from collections.abc import Callable
from functools import partial
from os.path import commonprefix
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import torch
import typer
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import sft
from benchmarks import workloads
from benchmarks.serving import timed, train_briefly
from benchmarks.training import spread
from sft_core.data import demo
from sft_core.host.hardware import precision_for

Scores = list[list[float]]

_BEAMS = 16
# The second has no padding, and suits a CPU's cache better.
_BATCH_SIZES = {"one padded batch": _BEAMS, "one beam at a time": 1}
_SHAPES = {"short": (20, 2, 5), "long": (40, 4, 11)}
"""The words in a step, and the steps that a beam has of its own and in common with the others."""


class PaddedPass:
    """What a careful engineer would write: the adapter merged, one pass for all of a beam's steps,
    and logits only for the two verdicts, at the steps' ends."""

    def __init__(self, adapter: Path, dtype: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(workloads.SMALL_MODEL)
        model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=dtype, device_map="auto")
        self._model = model.merge_and_unload().eval()
        self._verdicts = self._tokenizer.convert_tokens_to_ids(["-", "+"])

    def ids(self, question: str, beam: str) -> list[int]:
        first, *later = beam.strip().split("\n\n")
        steps = (f"{question}\n\n{first}", *later)
        said = (turn for step in steps for turn in (("user", step), ("assistant", "+")))
        turns = [{"role": role, "content": text} for role, text in said]
        return self._tokenizer.apply_chat_template(turns)["input_ids"]

    @torch.inference_mode()
    def scores(self, question: str, beams: list[str], batch_size: int) -> Scores:
        found = []
        for start in range(0, len(beams), batch_size):
            ids = [self.ids(question, beam) for beam in beams[start : start + batch_size]]
            batch = self._tokenizer.pad({"input_ids": ids}, return_tensors="pt")
            inputs = batch.input_ids.to(self._model.device)  # Padding on the right needs no mask.
            hidden = self._model.model(inputs, use_cache=False).last_hidden_state
            weights = self._model.lm_head.weight[self._verdicts].float()
            for own, states in zip(inputs, hidden, strict=True):
                ends = states[:-1][own[1:] == self._verdicts[1]]
                found.append((ends.float() @ weights.T).softmax(-1)[:, 1].tolist())
        return found


def _beams(words: int, own: int, shared: int) -> tuple[str, list[str]]:
    """Unfinished, as a search sends them. Their own steps differ in length."""
    random = Random(0)

    def steps(count: int) -> str:
        sizes = (random.randint(words * 3 // 4, words * 5 // 4) for _ in range(count))
        return "".join(f"{workloads.text(random, size)}.\n\n" for size in sizes)

    question, trunk = workloads.text(random, words), steps(shared)
    return question, [trunk + steps(own) for _ in range(_BEAMS)]


def _compare(
    loop: PaddedPass, score_steps: Callable[..., list[Scores]], shape: str, rounds: int
) -> None:
    question, beams = _beams(*_SHAPES[shape])
    ids = [loop.ids(question, beam) for beam in beams]
    tokens, shared = np.mean(list(map(len, ids))), len(commonprefix(ids))
    others = {name: partial(loop.scores, question, beams, it) for name, it in _BATCH_SIZES.items()}
    ours = partial(score_steps, [question], [beams])
    apart = np.abs(np.subtract(ours(), [way() for way in others.values()])).max()
    ways: list[Callable[[], object]] = [ours, *others.values()]
    own, *theirs = np.transpose([[timed(way)[0] for way in ways] for _ in range(rounds)])
    print(f"{shape}: {_BEAMS} beams of {tokens:.0f} tokens, which share {shared / tokens:.1%}")
    print(f"  score_steps: {spread(list(own), '.2f')} s; scores within {apart:.0e}")
    for name, seconds in zip(others, theirs, strict=True):
        ratio = spread(list(seconds / own), ".2f")
        print(f"  {name}: {spread(list(seconds), '.2f')} s; ratio {ratio}", flush=True)


def main(
    dtype: Annotated[str, typer.Option(help="As model.dtype.")] = "auto", rounds: int = 5
) -> None:
    with TemporaryDirectory() as scratch:
        os.environ["SFT_HOME"] = str((folder := Path(scratch)) / "home")
        data = workloads.write(folder / "steps.jsonl", demo.steps(Random(0)))
        settings = {"extends": "step-verify", "model": {"dtype": dtype}, "train": {"zero_stage": 2}}
        model = train_briefly(folder, "steps", workloads.SMALL_MODEL, data, settings)
        recipe = workloads.recipe_for(data, workloads.SMALL_MODEL, model={"dtype": dtype})
        print(f"In {(precision := precision_for(recipe))}")
        loop = PaddedPass(model.adapter, precision)
        with sft.load(model.recipe, run=model.run) as verifier:
            for shape in _SHAPES:
                _compare(loop, verifier.score_steps, shape, rounds)


if __name__ == "__main__":
    typer.run(main)
