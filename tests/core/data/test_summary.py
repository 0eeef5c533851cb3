"""What has changed since the champion's data."""

from sft_core.data.summary import changes_since, summary_in
from sft_core.operations.notify import message
from sft_core.store.runs import DataSummary, RunRecord, SourceSummary


def data(mean_tokens=100, **sources):
    each = (
        SourceSummary(name=name, rows=wrong + right, labels={"0": wrong, "1": right}, **dict(more))
        for name, (wrong, right, *more) in sources.items()
    )
    return DataSummary(sources=tuple(each), mean_tokens=mean_tokens)


def test_each_change_is_a_sentence():
    then = data(grown=(500, 500), shrunk=(5, 5), edited=(5, 5, ("version", "a")), gone=(1, 0))
    now = data(
        120.5,
        grown=(500, 1500, ("weight", 2)),
        shrunk=(5, 4),
        edited=(5, 5, ("version", "b")),
        new=(2, 2),
    )

    assert changes_since(then, now) == (
        "The source grown gained 1,000 rows (1,000 → 2,000).",
        "The source grown has the weight 2, and had 1.",
        "The source shrunk lost 1 row (10 → 9).",
        "The source edited has as many rows as before, but its files have changed.",
        "The source new is new, with 4 rows.",
        "The source gone is gone, with its 1 row.",
        "The share of label 1 went from 50.0% to 74.7% of the labelled rows.",
        "The mean length went from 100.0 to 120.5 tokens.",
    )
    assert changes_since(then, then) == ("No source gained or lost rows.",)


def test_a_champion_whose_run_stored_no_summary_is_compared_by_its_steps_figures():
    read = {"rows": 10, "rejected": 1, "by_label": {"rows": {"0": 5, "1": 5}}}
    figures = {"download": read, "tokenize": {"train": 6, "holdout": 2, "tokens": 800}}
    steps = [{"name": name, "status": "ran", "figures": each} for name, each in figures.items()]
    then = summary_in(RunRecord(id="a", recipe="mine", started="2026-01-01T00:00Z", steps=steps))

    assert changes_since(then, data(data=(6, 6))) == ("The data gained 1 row (11 → 12).",)


def test_the_webhook_says_what_changed():
    changed = data(a=(1, 1)).but(changes=("The source a gained 1 row (1 → 2).",))
    record = RunRecord(id="a", recipe="mine", started="2026-01-01T00:00Z", data=changed)

    sent = message(record, side_run=None)
    assert "Since the champion's data: The source a gained 1 row" in sent["text"]
    assert sent["run"]["data"]["sources"][0]["rows"] == 2
