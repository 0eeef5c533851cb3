from collections import Counter
from itertools import groupby

import numpy as np
import pandas as pd
import pytest

from sft_core.data.tables import TRAINING
from sft_core.text.token_rows import TokenRows
from sft_core.training.replay import increment_order
from tests.support.pipeline import Prepared, mix_of
from tests.support.rows import graded, write_jsonl


class Mix:
    """Two sources with even labels, of which the second is seen twice in an epoch."""

    def __init__(self, home, model, folder):
        sources = {
            "once": {"path": write_jsonl(folder / "once.jsonl", graded(600))},
            "twice": {"path": write_jsonl(folder / "twice.jsonl", graded(200, 600)), "weight": 2},
        }
        prepared = Prepared(home, mix_of("cot-verify", model, sources), True)
        self.rows = TokenRows(prepared.tokenize.folder / "train")
        self.table, self.settings = prepared.balance.folder / TRAINING, prepared.train.settings
        members = pd.read_parquet(self.table).set_index("id").member
        self.examples = pd.DataFrame(self.rows.examples).join(members, on="id")

    def some_groups(self, count, seed=0):
        groups = np.random.RandomState(seed).permutation(self.examples.group.unique())
        return self.examples.group.isin(groups[:count])

    def increment(self, is_new, replay=3, seed=0, **settings):
        settings = self.settings.but(**{"batch_size": 4, "epochs": 1} | settings)
        order = increment_order(self.rows, self.table, is_new.to_numpy(), settings, replay, seed)
        return self.examples.assign(is_new=is_new).iloc[order]


@pytest.fixture(scope="module")
def mix(home, model_folder, tmp_path_factory):
    return Mix(home, model_folder(), tmp_path_factory.mktemp("mix"))


@pytest.mark.parametrize("seed", range(5))
def test_labels_weights_and_groups_hold(mix, seed):
    is_new = mix.some_groups(40, seed)
    taken = mix.increment(is_new, seed=seed)
    old, whole = taken[~taken.is_new], mix.examples[~is_new]
    runs = Counter(len(list(run)) for _, run in groupby(taken.group))

    assert len(taken) == pytest.approx(4 * is_new.sum(), abs=4)
    assert taken.is_new.sum() >= is_new.sum() - 4
    assert old.member.mean() == pytest.approx(whole.member.mean(), abs=0.02)
    assert taken.label.mean() == pytest.approx(0.5, abs=0.01)
    assert (taken.groupby("id").size() == taken.groupby("id").member.first() + 1).mean() > 0.97
    assert set(runs) <= {2, 4}


def test_the_replay_evens_out_new_rows_that_all_have_one_label_within_their_source(mix):
    examples = mix.examples
    taken = mix.increment(mix.some_groups(100) & (examples.label == 0) & (examples.member == 0))

    assert taken.groupby("member").label.mean().tolist() == pytest.approx([0.5, 0.5], abs=0.01)


def test_each_epoch_has_the_new_rows_again_and_another_replay(mix):
    is_new = mix.some_groups(20)
    once, thrice = (mix.increment(is_new, epochs=epochs) for epochs in (1, 3))

    assert thrice.is_new.sum() == pytest.approx(3 * is_new.sum(), abs=4)
    assert thrice.id[~thrice.is_new].nunique() > 2.5 * once.id[~once.is_new].nunique()


def test_it_takes_its_share_of_max_steps_but_at_least_eight(mix):
    is_new = mix.some_groups(40)
    share = 4 * is_new.mean()

    assert len(mix.increment(is_new, max_steps=100)) == 4 * np.ceil(100 * share)
    assert len(mix.increment(mix.some_groups(1), max_steps=100)) // 4 in (8, 9)
    assert mix.increment(is_new, replay=0).is_new.all()


def test_the_seed_alone_decides_the_replay(mix):
    first, again, other = (mix.increment(mix.some_groups(20), seed=seed) for seed in (0, 0, 1))

    assert first.equals(again) and len(set(first.id) & set(other.id)) < first.id.nunique() / 2
