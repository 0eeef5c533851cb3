import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core.model.paths import PlainPath, TreePath
from sft_core.text.token_rows import Tokens
from sft_core.training.batching import BatchSchedule, split_step
from tests.support.rows import random_tree

GROUPS = np.repeat(np.arange(10, dtype=np.uint64), 3)


def test_the_order_that_the_training_version_stands_for():
    """If this must change, so must `job.VERSION`: stored trainings would not be repeatable."""
    assert BatchSchedule(GROUPS, 6, seed=42).examples(7).tolist() == [20, 19, 18, 5, 3, 4]


def test_an_epoch_has_each_example_once_with_its_group_beside_it():
    schedule = BatchSchedule(GROUPS, 4, seed=0)
    epochs = [np.concatenate([schedule.examples(8 * e + s) for s in range(8)]) for e in (1, 0)]

    for order in epochs:
        assert sorted(order) == list(range(30))
        assert (np.ptp(GROUPS[order].reshape(10, 3), axis=1) == 0).all()
    assert epochs[0].tolist() != epochs[1].tolist()


def test_a_huge_group_is_spread_over_the_epoch():
    groups = np.repeat(np.arange(2, dtype=np.uint64), 800)

    assert 0.3 < groups[BatchSchedule(groups, 400, seed=0).examples(0)].mean() < 0.7


@settings(max_examples=150)
@given(
    seeds=st.lists(st.integers(0, 999), min_size=1, max_size=5),
    ranks=st.integers(1, 4),
    tokens=st.integers(1, 300),
    most=st.none() | st.integers(1, 5),
    cost=st.sampled_from([TreePath.cost, PlainPath.cost]),
)
def test_a_split_step_has_every_sequence_once_within_the_limits(seeds, ranks, tokens, most, cost):
    groups = list(map(random_tree, seeds))
    waves = split_step(groups, ranks, cost, tokens, most)
    batches = [batch for wave in waves for batch in wave]

    assert sorted(id(each) for batch in batches for each in batch) == sorted(
        id(each) for group in groups for each in group
    )
    assert all(len(wave) == ranks and any(wave) for wave in waves)
    assert all(
        len(batch) <= 1 or (cost(batch) <= tokens and len(batch) <= (most or 99))
        for batch in batches
    )


def test_ranks_get_even_tokens_and_groups_stay_whole():
    random = np.random.RandomState(0)
    groups = []
    for _ in range(32):
        question = random.randint(999, size=100).tolist()
        rows = [
            question + random.randint(999, size=random.randint(50, 900)).tolist() for _ in range(2)
        ]
        groups.append([Tokens.spanning(ids, [(len(ids) - 1, len(ids))]) for ids in rows])
    [wave] = split_step(groups, 8, TreePath.cost, 16384, None)
    loads = list(map(TreePath.cost, wave))

    assert max(loads) / np.mean(loads) < 1.05
    assert sum(loads) == pytest.approx(sum(map(TreePath.cost, groups)), abs=5)
