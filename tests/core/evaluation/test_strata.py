"""A source cannot give the label away: not to training, and not to the gate."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

from sft_core.base.errors import BadInput
from sft_core.config.settings import GateSettings
from sft_core.data.balance import BalanceSettings, Share, decide
from sft_core.evaluation.gate import check_names, judge
from sft_core.evaluation.metric_tables import slice_tables
from tests.support.league import League
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import write_jsonl
from tests.support.scores import beside, metrics_of, noisy, picking


def solutions(random, shares, groups=100, rows=4):
    """Each source has its share of right solutions. Its questions differ in difficulty."""
    stratum = np.arange(groups * len(shares)) // groups
    share = np.array(shares)[stratum]
    chance = share + np.minimum(share, 1 - share) * random.uniform(-1, 1, len(share))
    group = np.arange(len(share)).repeat(rows)
    label = (random.random(len(group)) < chance[group]).astype(int)
    return pd.DataFrame(
        {"group": group, "question": group, "stratum": stratum[group], "label": label}
    )


def saying(rows, verdicts):
    return picking(rows, verdicts).assign(loss=1.0, tokens=1, bytes=1)


def gain_of(ours, theirs):
    return beside(ours, {"other": theirs}).gains()["other"]


BASES = {
    "always says Yes": lambda random, rows: np.ones(len(rows)),
    "guesses": lambda random, rows: random.random(len(rows)) < 0.5,
}


def promoted(base, groups, rows_per_group, trials, within_sources=True):
    """The share of trials in which a model that says Yes to the better source beats the base."""
    random, passes = np.random.default_rng(0), 0
    for _ in range(trials):
        rows = solutions(random, (0.25, 0.7), groups, rows_per_group)
        ours, theirs = saying(rows, rows.stratum), saying(rows, BASES[base](random, rows))
        passes += gain_of(ours if within_sources else ours.assign(stratum=0), theirs).lower() > 0
    return passes / trials


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize(
    ("groups", "rows"),
    [
        (30, 4),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in ((30, 1), (500, 1), (500, 4))),
    ],
)
def test_a_model_that_knows_only_the_source_is_seldom_promoted(base, groups, rows):
    assert promoted(base, groups, rows, trials=300) <= 0.07


def test_across_the_sources_that_model_would_pass():
    assert promoted("guesses", 100, 4, trials=20, within_sources=False) == 1


@pytest.mark.parametrize(
    ("gain", "groups", "least", "most"),
    [(-0.02, 30, 0, 0.08), pytest.param(0.02, 600, 0.95, 1, marks=pytest.mark.slow)],
)
def test_the_gates_other_rates_hold_within_sources(gain, groups, least, most):
    """The models disagree on a tenth of the groups."""
    random, passes = np.random.default_rng(0), []
    for _ in range(300):
        rows = solutions(random, (0.25, 0.7), groups)
        odds = [(0.1 - gain) / 2, (0.1 + gain) / 2, 0.9]
        change = random.choice([-1, 1, 0], 2 * groups, p=odds)[rows.group]
        ours, theirs = (saying(rows, rows.label ^ (change == each)) for each in (-1, 1))
        passes.append(gain_of(ours, theirs).lower() > -0.02)

    assert least <= np.mean(passes) <= most


def test_accuracy_and_auroc_are_scikit_learns_within_each_source_weighed_by_precision():
    parts = [noisy(seed, rows).assign(stratum=seed) for seed, rows in enumerate((400, 90))]
    found = metrics_of(pd.concat(parts, ignore_index=True))
    weights = [len(each) * each.label.var(ddof=0) for each in parts]
    accuracies = [sk.balanced_accuracy_score(it.label, it.choices.map(np.argmax)) for it in parts]
    areas = [sk.roc_auc_score(it.label, [yes - no for no, yes in it.choices]) for it in parts]

    assert found["accuracy"] == pytest.approx(np.average(accuracies, weights=weights))
    assert found["auroc"] == pytest.approx(np.average(areas, weights=weights))


def decision_on(shares):
    rows = solutions(np.random.default_rng(0), shares)
    ours, base = saying(rows, rows.stratum == 1), saying(rows, np.ones(len(rows)))
    return judge(GateSettings(), beside(ours, {"base model": base}), {})


def test_sources_with_one_label_count_only_if_no_source_has_both_and_the_reason_says_so():
    among, alone, one_class = map(decision_on, [(0, 1, 0.5), (0, 1), (1, 1)])

    assert (among.promoted, among.gain, among.groups) == (False, 0, 100)
    assert "leaves out 800 held-out rows from sources with one label" in among.reason
    assert alone.promoted and "No source has held-out rows of both labels" in alone.reason
    assert one_class.verdict == "inconclusive" and "all have one label" in one_class.reason


def trained(shares, column, most=None):
    """How many rows of each label each origin has in training."""
    random = np.random.default_rng(0)
    rows = solutions(random, shares, groups=150)
    groups = random.integers(2**64, size=len(rows), dtype="uint64")[rows.group]
    keys = pd.DataFrame(dict.fromkeys(("group", "question", "same"), groups)).assign(
        id=random.integers(2**64, size=len(rows), dtype="uint64"),
        label=rows.label,
        status="train",
        **dict.fromkeys(("member", "source", "generator"), 0) | {column: rows.stratum},
    )
    sources = tuple(Share(name=str(n)) for n in range(keys.member.nunique()))
    keys = decide(
        BalanceSettings(holdout=0.1, balance="train", max_rows=most, shares=sources), keys
    )
    return (
        keys[keys.status == "train"].groupby([rows.stratum, "label"]).size().unstack(fill_value=0)
    )


@pytest.mark.parametrize("column", ["member", "source", "generator"])
def test_labels_are_balanced_within_sources_and_within_files_and_generators_that_differ(column):
    whole, capped = trained((0.25, 0.7), column), trained((0.25, 0.7), column, most=100)

    assert whole[0].equals(whole[1]) and whole[0].min() > 100
    assert (capped[0] - capped[1]).abs().max() <= 1 and capped.sum(axis=None) == 100


def test_shards_of_one_source_are_trained_on_as_one_file_would_be():
    assert trained((0.4,) * 6, "source").equals(trained((0.4,) * 6, "no column"))


def test_a_source_with_one_label_stays_whole_and_leaves_the_others_balanced():
    counts = trained((0.4, 0), "member")

    assert counts.loc[0, 0] == counts.loc[0, 1] and counts.loc[1, 0] > 500


def graded_at(share, start, **columns):
    return [
        {
            "question": f"Question {n}",
            "solution": f"The answer is {s}",
            "label": (n + s) % 20 < share,
        }
        | columns
        for n in range(start, start + 120)
        for s in (0, 7)
    ]


def test_a_column_of_generators_is_read(home, model_folder, tmp_path):
    rows = graded_at(5, 0, Generator="weak") + graded_at(14, 120, Generator="strong")
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    prepared = Prepared(home, recipe_of("cot-verify", model_folder(), file, data={"holdout": 0.2}))
    kept = pd.read_parquet(prepared.balance.folder / "rows/train.parquet")

    assert kept.groupby(kept.row > 240).label.mean().tolist() == [0.5, 0.5]


def test_a_sources_metric_is_a_limit_and_the_report_sets_a_source_with_one_label_apart(
    tmp_path, model_folder
):
    shares = {"weak": 5, "strong": 14, "wrong": 0}
    sources = {
        name: str(write_jsonl(tmp_path / f"{name}.jsonl", graded_at(share, 120 * place)))
        for place, (name, share) in enumerate(shares.items())
    }
    league = League(tmp_path, model_folder(), {"sources": sources})
    found = league.night(
        0.8, gate={"min": {"sources.weak.accuracy": 0.6, "sources.wrong.recall_0": 0.99}}
    )
    scores = league.found.held_out.ours.query("member == 0")
    tables = {
        it.title: [row[0] for row in it.rows] for it in slice_tables(found.slices, "accuracy", "")
    }

    assert [each.holds for each in found.decision.limits] == [True, False]
    assert found.metrics["sources.weak.accuracy"] == pytest.approx(
        sk.balanced_accuracy_score(scores.label, scores.choices.map(np.argmax))
    )
    assert tables == {
        "Balanced accuracy by source": ["weak", "strong"],
        "Recall in the sources with one label": ["wrong"],
    }
    check_names(league.recipe)
    misspelt = league.recipe.but(gate=GateSettings(min={"sources.week.accuracy": 0.6}))
    with pytest.raises(BadInput, match=r"Did you mean sources\.weak\.accuracy"):
        check_names(misspelt)
