"""The inputs of `sft doctor --train`: a model's config, and rows of random tokens."""

import json
from pathlib import Path

import numpy as np

from sft_core.base.frozen import Frozen
from sft_core.config.settings.model import Precision
from sft_core.memory.forecast import Row
from sft_core.text.encoding import Encoded, Masked
from sft_core.text.token_rows import TokenWriter
from sft_core.training.batching import Schedule

TOKENS = 256
"""How many different ids the rows use."""

# The rows imitate graded solutions: four share each question, and each ends in a short verdict.
_GROUP, _USUAL_LENGTH, _VERDICT = 4, 256, 8

_FOR_A_GPU = {"hidden_size": 896, "num_attention_heads": 14, "num_hidden_layers": 24}
_FOR_A_GPU |= {"intermediate_size": 4864, "vocab_size": 151_936, "max_position_embeddings": 4096}
_FOR_A_CPU = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
_FOR_A_CPU |= {"intermediate_size": 512, "vocab_size": 4096, "max_position_embeddings": 512}


class RandomModelJob(Frozen):
    files: list[Path]
    """The config, and the model's own code if it has any."""
    dtype: Precision
    trust_remote_code: bool
    weights: Path
    tokenizer: Path


def write_small_config(folder: Path, for_gpu: bool) -> Path:
    """Write the config to use without a recipe, so no network is needed. For a GPU it is a 0.6B."""
    config = {"model_type": "qwen2", "num_key_value_heads": 2}
    config |= _FOR_A_GPU if for_gpu else _FOR_A_CPU
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_training_rows(folder: Path, longest: Row, steps: int, batch_size: int, seed: int) -> None:
    """Write one epoch of that many steps. The last step has the longest row that is allowed."""
    groups = np.arange(steps * batch_size, dtype=np.uint64) // _GROUP
    long_one = Schedule(groups, batch_size, seed).examples(steps - 1)[0]
    write_rows(folder, len(groups), longest, long_one, with_choices=False)


def write_rows(folder: Path, count: int, longest: Row, long_one: int, with_choices: bool) -> None:
    """Write rows of random tokens. The one at index `long_one` is as long as `longest`."""
    usual = min(_USUAL_LENGTH, longest.tokens)
    lengths = np.random.RandomState(0).randint(usual // 2 + 1, usual + 1, count).tolist()
    lengths[long_one] = longest.tokens
    random, shared = np.random.RandomState(0), usual // 4
    with TokenWriter(folder, with_choices) as writer:
        for number, length in enumerate(lengths):
            question = np.random.RandomState(number // _GROUP + 1).randint(1, TOKENS, shared)
            ids = [*question.tolist(), *random.randint(1, TOKENS, length - shared).tolist()]
            start = max(1, length - max(_VERDICT, round(length * longest.labelled)))
            encoded = Encoded([Masked(ids, [(start, length)])], start, [[1], [2]], was_cut=False)
            writer.add(number, number // _GROUP, number % 2, encoded)
