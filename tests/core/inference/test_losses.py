from functools import partial
from random import Random

import pytest

from sft_core.inference import losses
from sft_core.inference.interface import continuations
from sft_core.model.paths import PlainPath, TreePath


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("choices", [[[1], [2]], [[1, 3, 4], [2, 3]]])
@pytest.mark.parametrize(
    "batches", [losses._as_trees, partial(losses._as_padded, mixes_lengths=True)]
)
def test_batches_hold_each_row_once_and_keep_to_the_budget(batches, choices, seed):
    random = Random(seed)
    stems = [[7] * 9 + random.choices(range(50), k=random.randint(1, 40)) for _ in range(12)]
    prompts = [
        random.choice(stems) + random.choices(range(50), k=random.randint(0, 60)) for _ in range(50)
    ]
    rows = [continuations(each, choices) for each in prompts]
    budget, most = random.choice([60, 300, 5000]), random.choice([None, 1, 7])
    found = list(batches(rows, list(range(50)), budget, most))

    assert sorted(index for batch in found for index in batch) == list(range(50))
    path = TreePath if batches is losses._as_trees else PlainPath
    computed = len(choices) if len(choices[0]) > 1 else 1  # Choices of one token share their input.
    for batch in found:
        sequences = [each for index in batch for each in rows[index][:computed]]
        assert len(batch) <= (most or 50)
        is_stretched = path is TreePath and budget < 5000  # Only these share an eighth of it.
        assert len(batch) == 1 or path.cost(sequences) <= budget * (4 if is_stretched else 1)


@pytest.mark.parametrize(
    ("budget", "shared", "batches"), [(2048, 600, 1), (2048, 200, 2), (16384, 4800, 3)]
)
def test_a_cpus_batch_grows_rather_than_compute_a_long_prefix_again(budget, shared, batches):
    rows = [continuations([99] * shared + [at] * (budget // 10), [[1], [2]]) for at in range(16)]

    assert len(list(losses._as_trees(rows, list(range(16)), budget, None))) == batches


@pytest.mark.parametrize(
    ("mixes", "batches"), [(True, [[1, 3, 0, 2]]), (False, [[1, 3], [0], [2]])]
)
def test_a_row_is_padded_to_anothers_length_only_where_that_pays(mixes, batches):
    rows = [continuations([at] * length, [[1], [2]]) for at, length in enumerate((5, 9, 3, 9))]

    assert list(losses._as_padded(rows, [0, 1, 2, 3], 100, None, mixes)) == batches
