"""Our sampler beside transformers' `generate` at its best batch size: same model, prompts and
settings. About 25 minutes on two cores."""

import json
import time
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import typer
from transformers import AutoTokenizer

from benchmarks import workloads
from benchmarks.training import spread
from sft_core.config.settings.data import BOX_THE_ANSWER
from sft_core.inference.engine import Engine
from sft_core.inference.interface import Prompt, Sampling
from sft_core.model.spec import ModelSpec, numerics_for, runtime_for
from sft_core.store.home import Home
from sft_core.store.samples import Sample
from sft_core.text.turns import end_ids

_SAMPLES = 8
_SAMPLING = Sampling(max_tokens=256, temperature=1, top_p=0.95)


def _ours(engine: Engine, prompts: list[list[int]], seed: int) -> list[int]:
    """Returns the length of each sample."""
    samples: list[Sample] = []
    numbers = tuple(range(_SAMPLES))
    asked = [Prompt(key=key, ids=ids, numbers=numbers) for key, ids in enumerate(prompts)]
    engine.generate(asked, _SAMPLING.but(seed=seed), samples.extend)
    return [each.tokens for each in samples]


def _theirs(model: Any, tokenizer: Any, ends: list[int], prompts: list[list[int]]) -> list[int]:
    rows = [ids for ids in prompts for _ in range(_SAMPLES)]
    batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt").to(model.device)
    output = model.generate(
        **batch,
        do_sample=True,
        temperature=_SAMPLING.temperature,
        top_p=_SAMPLING.top_p,
        top_k=0,
        max_new_tokens=_SAMPLING.max_tokens,
        eos_token_id=ends,
    )[:, batch.input_ids.shape[1] :]
    has_ended = torch.isin(output, output.new_tensor(ends)).cumsum(1) > 0
    return ((~has_ended).sum(1) + has_ended[:, -1]).tolist()


def _rate(sample: Any, *arguments: Any) -> float:
    """Tokens a second. Samples a second would vary with the lengths that each side draws."""
    started = time.perf_counter()
    lengths = sample(*arguments)
    seconds = time.perf_counter() - started
    print(
        f"  {len(lengths)} samples of {sum(lengths) / len(lengths):.0f} tokens in {seconds:.0f} s"
    )
    return sum(lengths) / seconds


def main(
    problems: Annotated[Path, typer.Option(help="GSM8K's problems, each with a question.")],
    count: Annotated[int, typer.Option(help="How many of them to draw.")] = 32,
    batch_size: Annotated[list[int] | None, typer.Option(help="For `generate` to try.")] = None,
    rounds: int = 2,
    model: str = workloads.SMALL_MODEL,
) -> None:
    with TemporaryDirectory() as scratch:
        home = Home(Path(scratch))
        rows = workloads.write(home.root / "rows.jsonl", workloads.word_problems(40, 4))
        recipe = workloads.recipe_for(rows, model)
        inputs = workloads.steps_of(home, recipe)["download"]
        spec = ModelSpec(
            numerics=numerics_for(recipe),
            runtime=runtime_for(home, recipe),
            weights=inputs.weights.path,
            tokenizer=inputs.tokenizer.path,
        )
        (engine := Engine()).use(spec)
        tokenizer = AutoTokenizer.from_pretrained(spec.tokenizer, padding_side="left")
        lines = Random(0).sample(problems.read_bytes().splitlines(), count)
        turns = [
            [{"role": "user", "content": json.loads(e)["question"] + BOX_THE_ANSWER}] for e in lines
        ]
        prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        theirs = partial(_theirs, engine.model, tokenizer, end_ids(spec.tokenizer))

        def one_batch(size: int) -> float:
            """Its batches do not depend on one another, so one shows its speed. It gets the prompts
            of middling length, as a batch of sorted prompts has little padding."""
            wanted = max(1, size // _SAMPLES)
            return _rate(theirs, sorted(prompts, key=len)[max(0, count - wanted) // 2 :][:wanted])

        tried = {}
        for size in batch_size or (16, 32, 64, 128):
            tried[size] = one_batch(size)
            print(f"generate, batches of {size}: {tried[size]:,.0f} tokens/s", flush=True)
        best = max(tried, key=tried.__getitem__)
        pairs = [(_rate(_ours, engine, prompts, seed), one_batch(best)) for seed in range(rounds)]
    print(f"generate, at {best}  {spread([slow for _, slow in pairs], ',.0f')} tokens/s")
    print(f"sft              {spread([fast for fast, _ in pairs], ',.0f')} tokens/s")
    print(f"ratio            {spread([fast / slow for fast, slow in pairs], '.2f')}")
    print(spec.numerics.dtype)


if __name__ == "__main__":
    typer.run(main)
