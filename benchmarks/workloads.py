"""Rows to measure on. Speed depends on their lengths and on what they share, not on their sense."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random
from typing import Any

from huggingface_hub import snapshot_download

from sft_core.config.recipe import Request, Resolved, resolve
from sft_core.config.settings import Recipe
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.store.home import Home

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FILES = ["*.json", "*.txt", "model*.safetensors"]
_WORDS = (
    "the sum of each term is then less than half so we take that value and find its root which "
    "gives another bound on both sides hence every case follows from this step by the same rule"
)


def text(random: Random, words: int) -> str:
    return " ".join(random.choices(_WORDS.split(), k=words))


def long_solutions(count: int) -> Iterator[dict[str, Any]]:
    """Two solutions to each question: about 1,000 tokens a row, of which they share 150."""
    random = Random(0)
    for _ in range(count // 2):
        question = text(random, 85)
        for label in (False, True):
            solution = text(random, random.randint(550, 1100))
            yield {"question": question, "solution": solution, "label": label}


def word_problems(count: int, per_question: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Graded solutions as long as GSM8K's: questions of 50 words, and 270 tokens a row."""
    random = Random(seed)

    def sentences(number: int) -> str:
        parts = ((text(random, 8), random.randint(2, 99), text(random, 3)) for _ in range(number))
        return " ".join(f"{start.capitalize()} {figure} {end}." for start, figure, end in parts)

    for index in range(count):
        if index % per_question == 0:
            question = sentences(4) + " How many?"
        yield {"question": question, "solution": sentences(8), "label": random.random() < 0.4}


def conversations(count: int) -> Iterator[dict[str, Any]]:
    """Each has a system prompt of its own, so that not even that is shared."""
    random = Random(0)
    for _ in range(count):
        turns = [("system", 10), *[("user", 40), ("assistant", 120)] * random.randint(1, 3)]
        yield {
            "messages": [
                {"role": role, "content": text(random, random.randint(size // 3, size * 3 // 2))}
                for role, size in turns
            ]
        }


def pairs_of(graded: Path) -> Iterator[dict[str, Any]]:
    """Each question's right solutions with its wrong ones, as `keep: pairs` makes them."""
    by_question: dict[str, tuple[list[str], list[str]]] = {}
    for row in map(json.loads, graded.read_bytes().splitlines()):
        by_question.setdefault(row["question"], ([], []))[row["label"]].append(row["solution"])
    for question, (wrong, right) in by_question.items():
        for chosen, rejected in zip(right, wrong, strict=False):
            yield {"prompt": question, "chosen": chosen, "rejected": rejected}


def long_prompts(count: int) -> Iterator[dict[str, Any]]:
    """With the chat template, a prompt has about 300 tokens, and each answer about 100."""
    random = Random(0)
    for _ in range(count):
        chosen, rejected = (text(random, random.randint(80, 120)) for _ in range(2))
        yield {
            "prompt": text(random, random.randint(240, 300)),
            "chosen": chosen,
            "rejected": rejected,
        }


def write(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def with_window(model: str, folder: Path, window: int) -> Path:
    """The same weights with a sliding window in every layer. Mistral is Llama with a window."""
    source = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=_FILES)
    )
    config = json.loads((source / "config.json").read_bytes()) | {"sliding_window": window}
    if config["model_type"] == "llama":
        config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    else:  # The 7B's shape is Qwen2's.
        config |= {"use_sliding_window": True, "max_window_layers": 0, "layer_types": None}
    folder.mkdir()
    for file in source.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def recipe_for(data: Path, model: str, /, **overrides: Any) -> Recipe:
    request = Request(recipe="cot-verify", model=model, data=str(data), overrides=overrides)
    return resolve(request).recipe


def steps_of(home: Home, recipe: Recipe, **options: Any) -> LazySteps:
    resolved = Resolved(recipe=recipe, demo=False, track=recipe.name)
    return LazySteps(home, resolved, lambda work: work.do(home), **options)
