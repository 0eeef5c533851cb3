"""A sweep's logic. `tests/flows/test_sweeps.py` has it under Prefect."""

import shlex
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sft
from sft_core.config.recipe import Request, as_yaml, parse_assignments, resolve
from sft_core.config.settings import GateSettings, KeepSettings
from sft_core.data.balance import BalanceSettings, decide
from sft_core.evaluation.gate import judge
from sft_core.experiments import sweep as sweeping
from sft_core.experiments.sweep import (
    Sweep,
    best_of,
    command_to_train,
    parse_tries,
    tied_with,
    trials_of,
)
from sft_core.host.devices import reserved, this_host
from sft_core.objectives import gate_metric
from sft_core.store.gc import collect_garbage
from sft_core.store.runs import RunKeys, find_run
from sft_core.store.sweeps import SweepRecord
from sft_core.training import checkpoints
from tests.support.lab import Lab
from tests.support.rows import graded, write_jsonl
from tests.support.scores import beside, picking

RATES = {"train.learning_rate": [1e-7, 1e-6, 5e-3, 1e-2]}


@pytest.fixture(scope="module")
def lab(tmp_path_factory, model_folder):
    with Lab(tmp_path_factory.mktemp("sweep"), model_folder(), graded(300)) as lab:
        yield lab


def swept(lab, tries):
    sweep = Sweep(lab.home, lab.request(), tries)
    runs = sweep.finished()
    for trial in sweep.trials:
        if trial.number not in runs:
            runs[trial.number] = lab.run(trial.request, pins=sweep.pins_of(trial))
    return sweep.result(runs)


def test_trials_share_their_data_and_the_bases_scores_and_one_that_learns_is_picked(lab):
    result = swept(lab, RATES)
    ids = [each.id for each in result.runs]

    assert [lab.built.count(step) for step in ("download", "balance", "train", "score")] == [
        1,
        1,
        4,
        5,
    ]
    assert result.best in ids[2:] and result.beats_base
    assert [each.tied_with_best or each.id == result.best for each in result.runs] == [
        False,
        False,
        True,
        True,
    ]
    assert not list(lab.home.champions("").glob("*"))
    with pytest.raises(sft.BadInput, match="is a sweep's trial"):
        sft.promote(result.best)


def test_a_sweep_with_one_more_value_trains_only_that_and_new_data_trains_all(lab):
    first, lab.built = swept(lab, RATES), []
    wider = swept(lab, {"train.learning_rate": [*RATES["train.learning_rate"], 1e-5]})

    assert lab.built == ["train", "score"]
    assert [each.id for each in wider.runs[:4]] == [each.id for each in first.runs]
    write_jsonl(lab.data, graded(310))
    assert Sweep(lab.home, lab.request(), RATES).finished() == {}
    write_jsonl(lab.data, graded(300))


def test_gc_keeps_all_the_trials_of_a_recent_sweep_and_not_of_an_old_one(lab):
    runs = tuple(each.id for each in swept(lab, RATES).runs)
    oldest = find_run(lab.home, runs[0]).model.parent
    for days, is_kept in ((1, True), (31, False)):
        started = datetime.now(UTC) - timedelta(days=days)
        record = {"track": "mine+tuning", "flow_run": "", "keep": KeepSettings()}
        SweepRecord(id="a", started=started, runs=runs, **record).store(lab.home)
        assert (
            oldest not in [it.path for it in collect_garbage(lab.home, dry_run=True)]
        ) == is_kept


def test_a_failed_trial_is_listed_and_the_others_are_ranked(lab):
    result = swept(lab, {"data.where": [{"label": True}, {}]})

    assert "one class" in result.runs[0].error and result.runs[0].metrics == {}
    assert result.best == result.runs[1].id
    with pytest.raises(sft.BadInput, match="Every trial failed"):
        swept(lab, {"data.where": [{"label": True}]})


def test_trials_with_other_splits_are_ranked_on_rows_that_no_gate_uses(lab):
    alone, both = (swept(lab, {"data.holdout": shares}) for shares in ([0.4], [0.4, 0.7]))

    assert 0.3 < both.groups / alone.groups < 0.7  # Half of what 0.4 leaves is the gate's at 0.7.


def test_the_order_of_the_values_has_no_bearing_on_a_chat_sweep(tmp_path, model_folder):
    rows = [{"prompt": row["question"], "response": row["solution"]} for row in graded(60)]
    own = {"data": {"verdict": False, "balance": "none"}, "train": {"max_steps": 5}}
    with Lab(tmp_path, model_folder(), rows, **own) as lab:
        forth, back = (
            swept(lab, {"data.train_on": ["all", "response"][::step]}) for step in (1, -1)
        )

    assert forth.metric == "loss_per_byte"
    assert (forth.best, forth.runs, forth.reference) == (back.best, back.runs[::-1], back.reference)


def keys_of(random, groups, members=1):
    """Two rows to each group, one of each label. Each source asks some of the same questions."""
    question = random.integers(2**64, size=groups, dtype="uint64").repeat(2)
    keys = pd.DataFrame(
        {"question": question, "label": np.arange(2 * groups) % 2, "status": "train"}
    )
    each = [
        keys.assign(member=m, group=question + np.uint64(m * 2**61))[m * 20 :]
        for m in range(members)
    ]
    keys = pd.concat(each, ignore_index=True).assign(source=0, generator=0)
    return keys.assign(
        same=keys.question, id=random.integers(2**64, size=len(keys), dtype="uint64")
    )


@settings(max_examples=15)
@given(st.integers(0, 1000), st.floats(0.1, 0.6), st.floats(0.1, 0.6), st.integers(1, 3))
def test_a_trial_neither_trains_nor_is_scored_on_a_row_of_the_gate(seed, holdout, tuning, members):
    keys = keys_of(np.random.default_rng(seed), 200, members)
    split = BalanceSettings(holdout=holdout, balance="none", max_rows=None)
    if members > 1:
        split = BalanceSettings(**dict(split) | {"shares": [{"name": "a"}] * members})
    real, trial = decide(split, keys).status, decide(split.but(tuning=tuning), keys).status

    assert (trial == "gate").equals(real == "holdout")
    assert not set(keys.question[trial == "train"]) & set(keys.question[trial == "holdout"])


ACCURACY = gate_metric("accuracy")


def with_verdicts(random, rows, accuracy):
    picks = np.where(random.random(len(rows)) < accuracy, rows.label, 1 - rows.label)
    return picking(rows, picks)


@pytest.mark.slow
def test_the_winner_of_ten_equal_trials_passes_the_gate_no_more_often_than_any_of_them():
    """Each is three points worse than the champion. The control picks on the gate's rows."""
    random, passes = np.random.default_rng(0), []
    split = BalanceSettings(holdout=0.4, tuning=0.2, balance="none", max_rows=None)
    for _ in range(150):
        keys = decide(split, keys_of(random, 300))
        rows = keys[["group", "label"]]
        trials = {str(n): with_verdicts(random, rows, 0.77) for n in range(10)}
        tuning, gate = (
            {n: it[keys.status == status] for n, it in trials.items()}
            for status in ("holdout", "gate")
        )
        champion = {"champion": with_verdicts(random, rows, 0.8)[keys.status == "gate"]}
        picked = best_of(ACCURACY, tuning), str(random.integers(10)), best_of(ACCURACY, gate)
        passes.append(
            [
                judge(GateSettings(tolerance=0.05), beside(gate[n], champion), {}).promoted
                for n in picked
            ]
        )
    winner, anyone, peeking = np.array(passes, float).T

    def excess(of):
        return (of - anyone).mean() / ((of - anyone).std(ddof=1) / np.sqrt(len(of)))

    assert anyone.mean() > 0.05
    assert excess(winner) < 3 < excess(peeking)


def test_of_equal_trials_hardly_any_is_called_worse_than_the_luckiest():
    random = np.random.default_rng(0)
    rows, called = keys_of(random, 100)[["group", "label"]], 0
    for _ in range(20):
        trials = {str(n): with_verdicts(random, rows, 0.8) for n in range(6)}
        called += 5 - len(tied_with(ACCURACY, best_of(ACCURACY, trials), trials))

    assert called <= 5


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-4,3e-4", [1e-4, 3e-4]),
        ("[1, 2]", [1, 2]),
        ("null,4bit", [None, "4bit"]),
        ("[q_proj,v_proj],[all-linear]", [["q_proj", "v_proj"], ["all-linear"]]),
        ("'a, b',/c/d.jsonl", ["a, b", "/c/d.jsonl"]),
    ],
)
def test_a_list_is_read_as_people_write_it(text, values):
    assert parse_tries([f"a.b={text}"]) == {"a.b": values}


@given(
    st.one_of(
        st.text(st.characters(codec="utf-8")),
        st.floats(allow_nan=False, allow_infinity=False),
        st.sampled_from(["null", "no", "a/b", None, [1, "x"]]),
    )
)
def test_a_value_is_printed_as_set_reads_it(value):
    assert parse_assignments([f"a={as_yaml(value)}"]) == {"a": value}


@pytest.mark.parametrize(
    ("tries", "error"),
    [
        (["train.learning_rat=1,2"], "Did you mean train.learning_rate"),
        (["train.epochs=1,-2"], "With train.epochs=-2"),
        (["lora.rank=0,8", "model.quantize=null,4bit"], "With lora.rank=0, model.quantize"),
        (["train.epochs=1,1.0"], "are the same settings"),
        (["train.epochs=1", "train.epochs=2"], "twice"),
        (["train.epochs"], "takes KEY=LIST"),
        (["train.epochs=[]"], "needs a list of values"),
        (["data.prompt_template={{ a }}: b"], "Quote any text"),
        (["data.path=rows.jsonl,gone.jsonl"], "gone.jsonl"),
        (["data.tuning=0.1,0.2"], "Use --set"),
        (["train.processes=1,null"], "does not change the model"),
        ([f"{key}={list(range(1, 40))}" for key in ("train.seed", "lora.rank")], "1,521 trials"),
    ],
)
def test_keys_and_values_are_checked_before_anything_trains(lab, monkeypatch, tries, error):
    monkeypatch.chdir(lab.folder)
    with pytest.raises(sft.BadInput, match=error):
        Sweep(lab.home, lab.request(), parse_tries(tries))


@pytest.mark.parametrize("key", ["lr_scheduler_type", "lr_schedule"])
def test_so_are_the_trainers_own_arguments(lab, monkeypatch, key):
    from sft_core.training.arguments import check_extras

    monkeypatch.setattr(sweeping, "call_in_child", lambda _, extras: check_extras(extras))
    Sweep(lab.home, lab.request(), {"train.extra.lr_scheduler_type": ["linear", "cosine"]})
    with pytest.raises(sft.BadInput, match=r"train\.extra"):
        Sweep(lab.home, lab.request(), {f"train.extra.{key}": ["linear", "cosin"]})


def test_the_last_command_trains_the_winners_settings_on_all_the_rows(lab):
    request = lab.request(**{"data.tuning": 0.3, "data.where": {"meta.kind": [0]}})
    tries = {"data.prompt_template": ["it's {{ question }}\n$(x) {{ solution }}"], "lora.rank": [4]}
    [trial] = trials_of(lab.home, request, tries)
    _, _, recipe, *options = shlex.split(command_to_train(lab.home, request, trial))
    real = resolve(Request(recipe=recipe, overrides=parse_assignments(options[1::2])))
    own = trial.resolved.recipe

    assert real.track == "mine" and own.data.tuning == 0.3
    assert real.recipe == own.but(data=own.data.but(tuning=None), notify=real.recipe.notify)


@pytest.mark.parametrize(
    ("trials", "busy", "needs", "expected"),
    [
        (8, 0, 1, (1, 8)),
        (2, 0, 1, (4, 2)),
        (2, 4, 1, (2, 4)),
        (8, 0, 3, (3, 2)),
        (8, 0, 9, (None, 1)),
    ],
)
def test_trials_share_out_the_free_devices_as_far_as_the_model_fits(
    lab, monkeypatch, trials, busy, needs, expected
):
    def forecast(_home, recipe, *_):
        return SimpleNamespace(verdict="fits" if recipe.train.processes >= needs else "too-large")

    monkeypatch.setattr(sweeping, "try_profile", lambda *_: SimpleNamespace(longest=64))
    monkeypatch.setattr(sweeping, "forecast_for", forecast)
    sweep = Sweep(
        lab.home,
        lab.request(train={"devices": list(range(8))}),
        {"train.seed": list(range(trials))},
    )
    host = this_host(sweep.trials[0].resolved.recipe.train)
    with reserved(lab.home, [host.but(processes=busy)]):
        placed, at_once = sweep.placed(sweep.trials)

    assert ({each.resolved.recipe.train.processes for each in placed}, at_once) == (
        {expected[0]},
        expected[1],
    )


def test_a_half_trained_trial_gets_the_processes_that_wrote_its_checkpoint(lab, monkeypatch):
    request = lab.request(train={"devices": list(range(8)), "max_steps": 1})
    sweep = Sweep(lab.home, request, {"train.seed": [7]})
    run = lab.run(sweep.trials[0].with_settings(lab.home, {"train.processes": 1}).request)
    work = lab.home.work(RunKeys.of(lab.home, run).keys["train"].digest)
    monkeypatch.setattr(sweeping, "try_profile", lambda *_: None)

    assert sweep.placed(sweep.trials)[0][0].resolved.recipe.train.processes is None
    (folder := checkpoints.folder_of(work, 20)).mkdir(parents=True)
    (folder / "seal.json").touch()
    assert sweep.placed(sweep.trials)[0][0].resolved.recipe.train.processes == 1
