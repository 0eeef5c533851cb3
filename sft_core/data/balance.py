"""The balance step: which rows are trained on and how often, which are held out, and which dropped.

No choice is made by chance, so a row keeps its side of the split, and its rank in the sampling
order, as the data grows. Only the rows' hashes, their *keys*, are held in memory.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from sft_core.base.errors import BadInput, excerpt
from sft_core.base.first_error import UNKNOWN
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.config.settings.data import Balance
from sft_core.data.download import data_version
from sft_core.data.questions import same_questions
from sft_core.data.row_stats import STATUSES, BalanceStats, RowCounter, place
from sft_core.data.source import RowTable, Source
from sft_core.data.split import ANOTHER_ORDER, has_several_labels, pooled, split, strata_of
from sft_core.data.tables import (
    NO_LABEL,
    SELECTION,
    SPLITS,
    TableWriter,
    both_sides,
    read_blocks,
    read_rows,
    rows_in,
    with_column,
)
from sft_core.store import UNBUILT, Home, Part, Work

GATE_HASHES = "gate.npy"
"""With `data.tuning`, this file has the ids, groups and questions of the gate's rows."""
LEFT_OUT = "left_out.parquet"
"""The rows that are not trained on. One `is_spare` if it could be, but there are enough like it."""

# As `ANOTHER_ORDER`, and unrelated to it.
_A_THIRD_ORDER = np.uint64(0xD6E8FEB86659FD93)
_KEYS = [
    "id", "group", "label", "question", "member", "source", "generator", "first_error", "critique",
]  # fmt: skip
_DECIDED = ("id", "group", "question", "times", "copies", "stratum")
_SPARE = (
    "unmixed", "over_per_problem", "critiqued", "uncritiqued", "weighted_out", "undersampled",
    "over_max_rows",
)  # fmt: skip
_REJECTIONS = {
    "conflict": "the same input also appears with another label",
    "leak": "its group or its question is in the validation split",
    "crossing": "its group is on one side of the split, and its question on the other",
}


class Share(Frozen):
    """How much of one of `data.sources` to train on."""

    name: str
    weight: float = 1
    max_rows: int | None = None


class SampleChoice(Frozen):
    """Which rows of a source with `sample` to train on."""

    member: int
    only_mixed: bool
    per_problem: int | None


class BalanceSettings(Frozen):
    holdout: float
    tuning: float | None = None
    balance: Balance
    max_rows: int | None
    shares: tuple[Share, ...] | None = None
    sampled: tuple[SampleChoice, ...] | None = None
    keep_best: Literal[True] | None = None
    steps: Literal[True] | None = None
    """Set if each step is trained on its own label. A flawed solution then has both labels."""
    critiques: Literal[True] | None = None
    """Set if a row is trained on once for each critique that it has."""
    junk: float = 0
    junk_template: str | None = None
    junk_separator: str | None = None
    """These three are set by `trust/junk.py`, which adds to this step's output."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        data = recipe.data
        shares = tuple(
            Share(name=name, weight=source.weight, max_rows=source.max_rows)
            for name, source in data.sources.items()
        )
        sampled = tuple(
            SampleChoice(member=member, only_mixed=own.keep == "mixed", per_problem=own.per_problem)
            for member, name in enumerate(data.sources or ["data"])
            if (own := data.sampling.get(name))
        )
        return cls(
            holdout=data.holdout,
            tuning=data.tuning,
            balance=data.balance,
            max_rows=data.max_rows,
            shares=shares or None,
            sampled=sampled or None,
            keep_best=recipe.train.keep_best or None,
        )


def balance_work(
    recipe: Recipe, table: RowTable, overlap: Part | None = None, critiques: Part | None = None
) -> Work:
    """`overlap` has the questions that the model is measured on, for `data.decontaminate`.
    `critiques` has copies of some training rows, each with a teacher's critique."""
    inputs = {"rows": table.rows} | ({"critiques": critiques} if critiques else {})
    inputs |= {"overlap": overlap} if overlap and recipe.data.decontaminate else {}
    version, settings = data_version("pyarrow", "pandas"), BalanceSettings.of(recipe)
    if all(_has_no_labels(recipe, each) for each in table.source.members):
        settings = settings.but(balance="none")
    if reading := table.source.members[0].steps:
        has_step_labels = reading.labels == "each"
        settings = settings.but(steps=has_step_labels or None, critiques=reading.critiques or None)
    return Work("balance", version, balance, settings, inputs, {"files": table.files})


def _has_no_labels(recipe: Recipe, source: Source) -> bool:
    """Whether the recipe says so itself. Then a `data.balance` that it has inherited is no sign of
    labels that were lost."""
    sample = recipe.data.sampling.get(source.name)
    return bool(source.pairs or (sample and sample.grader == "none"))


def check_mix(home: Home, work: Work) -> None:
    """Raise now what this work of the step would raise later. It writes nothing."""
    if UNBUILT not in work.inputs.values() and not work.find(home):
        paths = {name: part.path for name, part in work.inputs.items()}
        settings = cast(BalanceSettings, work.settings)
        _decided(
            settings.but(critiques=None), paths["rows"], work.how["files"], paths.get("overlap")
        )


def rows_to_critique(
    settings: BalanceSettings, rows: Path, files: Sequence[str], overlap: Path | None = None
) -> pd.DataFrame:
    """The `id` and `label` of each row that would be trained on if it had a critique."""
    keys = _decided(settings.but(critiques=None), rows, files, overlap)
    has_one = keys.id.isin(keys.id[keys.critique != 0])
    return keys.loc[keys.status.isin(["train", SELECTION]) & ~has_one, ["id", "label"]]


def balance(
    settings: BalanceSettings,
    output: Path,
    rows: Path,
    files: Sequence[str],
    overlap: Path | None = None,
    critiques: Path | None = None,
) -> BalanceStats:
    keys = _decided(settings, rows, files, overlap, critiques)
    with RowCounter(output, files) as counter, ExitStack() as stack:
        writers = {
            side: stack.enter_context(TableWriter(output / f"rows/{side}.parquet"))
            for side in ((*SPLITS, SELECTION) if settings.keep_best else SPLITS)
        }
        for places, block in read_blocks(*both_sides(rows), *filter(None, [critiques])):
            decided = keys[places]
            for name in _DECIDED:
                block = with_column(block, name, decided[name].to_numpy())
            for status, writer in writers.items():
                writer.extend(block.filter(pa.array(decided.status == status)))
            _reject(counter, block, decided.status)
        counts = keys[~keys.status.isin(_REJECTIONS)].groupby(["status", "member", "label"])
        for (status, member, label), count in counts.size().items():
            counter.count_many(status, int(member), int(label), count)
    if settings.tuning:
        hashes = keys.loc[keys.status == "gate", ["id", "group", "question"]]
        np.save(output / "rows" / GATE_HASHES, np.unique(hashes))
    rest = keys[~keys.status.isin(["train", "repeats"])]
    rest = rest.assign(is_spare=rest.status.isin(_SPARE) & ~rest.was_held_out & ~rest.was_selected)
    rest[["id", "group", "label", "is_spare"]].to_parquet(output / LEFT_OUT, index=False)
    labels = keys.label[keys.was_held_out & (keys.label != NO_LABEL)]
    return counter.stats(
        BalanceStats,
        holdout_groups=keys.group[keys.status == "holdout"].nunique(),
        prior=labels.eq(1).mean() if len(labels) else None,
    )


def _reject(counter: RowCounter, block: pa.Table, statuses: pd.Series) -> None:
    is_rejected = statuses.isin(_REJECTIONS)
    for row, status in zip(
        rows_in(block.filter(pa.array(is_rejected))), statuses[is_rejected], strict=True
    ):
        # Raters and rollouts do differ about steps, and public data repeats solutions to show it.
        is_fault = status == "conflict" and row.first_error == UNKNOWN
        counter.reject(row, _REJECTIONS[status], is_fault=is_fault)


def _decided(
    settings: BalanceSettings,
    rows: Path,
    files: Sequence[str],
    overlap: Path | None = None,
    critiques: Path | None = None,
) -> pd.DataFrame:
    def keys_of(side: str) -> pd.DataFrame:
        return (
            pq.read_table(rows / f"{side}.parquet", columns=_KEYS).to_pandas().assign(status=side)
        )

    keys = pd.concat(map(keys_of, SPLITS), ignore_index=True)
    keys["same"] = _same_questions(rows)
    taught = pd.read_parquet(critiques, columns=["id", "critique"]) if critiques else None
    keys = decide(settings, keys, np.load(overlap) if overlap else (), taught)
    used = set(keys.member[keys.status.isin([*SPLITS, SELECTION])].unique())
    for member, share in enumerate(settings.shares or ()):
        if share.weight and member not in used:
            statuses = keys.status[keys.member == member].value_counts()
            why = ", ".join(
                f"{STATUSES[status]}: {count:,}" for status, count in statuses.items() if count
            )
            raise BadInput(
                f"data.sources.{share.name} ends up with no rows ({why or 'all are set aside'}). "
                f"{_first_row(rows, files, member)}Change it, or set its weight to 0."
            )
    return keys


@lru_cache(maxsize=1)  # For the step after `check_mix`. A stored output never changes.
def _same_questions(rows: Path) -> np.ndarray:
    return same_questions(*both_sides(rows))


def _first_row(rows: Path, files: Sequence[str], member: int) -> str:
    for row in read_rows(*both_sides(rows)):
        if row.member == member:
            question = excerpt(row.example.question())
            return f"Its first is {place(files[row.source], row.row, row.line)}: {question}. "
    return ""


def decide(
    settings: BalanceSettings,
    keys: pd.DataFrame,
    contaminated: Collection[int] = (),
    taught: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """The keys with each row's `status`, its `stratum`, and the `times` that an epoch sees it.

    The status starts as the side of the row's file, and ends as its side, or why it is dropped.
    Each of the `taught` critiques adds a row at the end.
    """
    shares = settings.shares or (Share(name="data"),)
    keys = keys.assign(status=keys.status.astype(pd.CategoricalDtype(list(STATUSES))), times=1)
    keys["copies"] = np.int32(1)
    _check_labels(settings, keys)
    keys["stratum"] = strata_of(keys)
    split(keys, settings.holdout)
    _check_groups(keys)
    if settings.tuning:
        _split_for_tuning(keys, settings.tuning)
    sampled = settings.sampled or ()
    is_vote = (keys.status == "holdout") & keys.member.isin([each.member for each in sampled])
    _tell_repeats_apart(keys, is_vote)
    _drop_repeats(keys, settings)
    _decontaminate(keys, contaminated)
    for each in sampled:
        _keep_samples(keys, each)
    _check_sides(keys, settings)
    if settings.critiques:
        keys = _by_critique(keys, taught)
        is_vote = is_vote.reindex(keys.index, fill_value=False)

    is_balanced, taken = settings.balance != "none", pd.Series(False, keys.index)
    # A row that several sources have goes to the one with the most weight that has room for it.
    for member in sorted(range(len(shares)), key=lambda member: -shares[member].weight):
        is_own = (keys.member == member) & keys.status.isin(SPLITS)
        keys.loc[is_own & keys.id.isin(keys.id[taken]), "status"] = "repeats"
        _cap(keys, is_own, shares[member].max_rows, is_balanced)
        taken |= is_own & keys.status.isin(SPLITS)
    _weigh(keys, pd.Series(np.array([share.weight for share in shares])[keys.member], keys.index))
    _check_sides(keys, settings)
    if settings.keep_best:
        _set_aside_for_selection(keys, settings.holdout)
    keys["was_held_out"], keys["was_selected"] = keys.status == "holdout", keys.status == SELECTION
    training = ("train", SELECTION)
    for side in {"none": (), "train": training, "both": (*training, "holdout")}[settings.balance]:
        _undersample(keys, (keys.status == side) & ~is_vote, keeps_flawed=bool(settings.steps))
    _cap(keys, True, settings.max_rows, is_balanced)
    held = keys[keys.status == "holdout"]
    keys.loc[held.index, ["group", "question"]] = pooled(held)
    return keys


def _split_for_tuning(keys: pd.DataFrame, tuning: float) -> None:
    """The gate's rows go unused, and some of the training groups are held out in their place."""
    keys.loc[keys.status == "holdout", "status"] = "gate"
    rest = keys[keys.status == "train"].assign(group=lambda rest: rest.group * ANOTHER_ORDER)
    split(rest, tuning)
    keys.loc[rest.index, "status"] = rest.status
    if not set(SPLITS) <= set(rest.status):
        raise BadInput(
            f"With data.tuning={tuning:g}, the {rest.group.nunique():,} training groups all fall "
            "on one side, and a trial needs some to train on and some to score. Add rows."
        )


def _set_aside_for_selection(keys: pd.DataFrame, share: float) -> None:
    """Weights that were picked on the gate's rows would seem better there than they are."""
    rest = keys[keys.status == "train"].assign(group=lambda rest: rest.group * _A_THIRD_ORDER)
    split(rest, share)
    if not (rest.status == "holdout").any():
        rest.loc[rest.same == rest.same[rest.group.idxmin()], "status"] = "holdout"
    if set(rest.label[rest.status == "train"]) != set(rest.label):
        raise BadInput(
            f"train.keep_best sets aside {share:.0%} of the {rest.group.nunique():,} training "
            "groups, which leaves too few to train on. Add rows, or turn it off."
        )
    keys.loc[rest.index, "status"] = rest.status
    keys.loc[rest.index[rest.status == "holdout"], ["status", "times"]] = SELECTION, 1


def _check_groups(keys: pd.DataFrame) -> None:
    """Groups that all share their questions follow the first of them to one side."""
    sides = set(keys.status) & set(SPLITS)
    groups = keys.groupby("same").group.nunique() if len(sides) == 1 else None
    if groups is not None and (groups > 1).mean() > 0.5 and len(groups) > keys.group.nunique():
        raise BadInput(
            "The groups of data.group_by share most of their questions, so none can be held out "
            "without its questions being trained on. Leave it unset, or name a column that has "
            "one value for each question."
        )


def _decontaminate(keys: pd.DataFrame, contaminated: Collection[int]) -> None:
    is_trained = keys.status == "train"
    is_measured = is_trained & keys.same.isin(keys.same[keys.question.isin(contaminated)])
    if is_measured.any() and is_measured.equals(is_trained):
        raise BadInput(
            "Every training row asks a question of validation.sets or validation.reasoning, so "
            "data.decontaminate leaves none. Measure on other questions than those of the data."
        )
    keys.loc[is_measured, "status"] = "contaminated"


def _tell_repeats_apart(keys: pd.DataFrame, is_vote: pd.Series) -> None:
    """A held-out problem keeps all its samples, so each repeat among them gets an id of its own."""
    if is_vote.any():
        ids = keys.id[is_vote]
        earlier = ids.groupby(ids).cumcount() + ids.isin(keys.id[~is_vote])
        keys.loc[is_vote, "id"] = ids + earlier.astype("uint64")


def _keep_samples(keys: pd.DataFrame, settings: SampleChoice) -> None:
    def rows() -> pd.DataFrame:
        return keys[(keys.member == settings.member) & (keys.status == "train")].sort_values("id")

    if settings.only_mixed:
        labels = rows().groupby("question").label.transform("nunique")
        keys.loc[labels.index[labels == 1], "status"] = "unmixed"
    if settings.per_problem:
        turn = (own := rows()).groupby(["question", "label"]).cumcount()
        place = turn.groupby(own.question).rank(method="first")
        keys.loc[place.index[place > settings.per_problem], "status"] = "over_per_problem"


def _by_critique(keys: pd.DataFrame, taught: pd.DataFrame | None) -> pd.DataFrame:
    """A training row counts once for each critique, under an id of its own. A held-out row needs
    none, and is kept whatever a teacher would say, or the gate would see only the easy ones."""
    is_bare = (keys.status == "train") & (keys.critique == 0)
    added = keys[:0]
    if taught is not None:
        parents = keys[is_bare].drop_duplicates("id").drop(columns="critique")
        added = taught.merge(parents, "inner", "id")
        assert len(added) == len(taught)
    keys.loc[is_bare, "status"] = "uncritiqued"
    keys.loc[is_bare & keys.id.isin(added.id), "status"] = "critiqued"
    keys = pd.concat([keys, added], ignore_index=True)
    if not (is_trained := keys.status == "train").any():
        raise BadInput(
            "A critic is trained on critiques, and no training row has one. Give the rows a column "
            "`critique`, or name teachers in data.critiques.models."
        )
    keys.loc[is_trained, "id"] += keys.critique[is_trained]
    return keys


def _drop_repeats(keys: pd.DataFrame, settings: BalanceSettings) -> None:
    """Repeats within a source, and conflicts within the whole mix. A solution with another critique
    is no repeat in training, and no further vote when it is held out."""
    held, critique = keys[keys.status == "holdout"], ["critique"] * bool(settings.critiques)
    keys.loc[held.index, "copies"] = (
        held.groupby(["id", "member", *critique]).id.transform("size").astype("int32")
    )
    remaining = keys[~keys.status.isin(["leak", "crossing"])].sort_values("group", kind="stable")
    if critique:
        remaining["critique"] *= remaining.status == "train"
    is_repeat = remaining.duplicated(["id", "label", "member", *critique])
    keys.loc[remaining.index[is_repeat], "status"] = "repeats"
    has_conflict = remaining.groupby("id").label.transform("nunique") > 1
    if "first_error" in keys and len(placed := remaining[remaining.first_error != UNKNOWN]):
        places = placed.groupby("id").first_error.nunique()
        has_conflict |= remaining.id.isin(places.index[places > 1])
    keys.loc[remaining.index[has_conflict], "status"] = "conflict"


def _cap(keys: pd.DataFrame, among: pd.Series | bool, most: int | None, is_balanced: bool) -> None:
    if not most:
        return
    rows = keys[(keys.status == "train") & among].sort_values(["group", "id"])
    if is_balanced and (has_label := rows.label != NO_LABEL).any():
        # Take from each class in turn. Each stratum keeps its share, as do rows without a label.
        strata = _balanced_together(rows).where(has_label, -2)
        times = rows.groupby([strata, rows.label]).times
        totals = times.transform("sum").groupby(strata).transform("max")
        turn = (times.cumsum() - rows.times) * totals[has_label].max() / totals
        rows = rows.iloc[np.argsort(turn.to_numpy(), kind="stable")]
    keys.loc[rows.index[most:], "status"] = "over_max_rows"


def _weigh(keys: pd.DataFrame, weights: pd.Series) -> None:
    """With a weight of 2.25, every row is seen twice, and a fixed quarter of them once more."""
    fraction, whole = np.modf(weights)
    draw = (keys.id.to_numpy() * ANOTHER_ORDER >> np.uint64(11)) / 2**53
    keys["times"] = (whole + (draw < fraction)).where(keys.status == "train", 1).astype("int32")
    keys.loc[keys.times == 0, "status"] = "weighted_out"


def _undersample(keys: pd.DataFrame, among: pd.Series, keeps_flawed: bool) -> None:
    """Until an epoch sees each label of a stratum as often as its rarest. Rows without one stay.
    So do all flawed solutions with `keeps_flawed`, as each has only one wrong step to teach."""
    rows = keys.loc[among & (keys.label != NO_LABEL), ["id", "label", "times", "stratum"]]
    strata = _balanced_together(rows := rows.sort_values("id"))
    times = rows.groupby([strata, rows.label]).times
    seen_before, rarest = times.cumsum() - rows.times, times.transform("sum").groupby(strata)
    is_spare = (seen_before >= rarest.transform("min")) & ((rows.label == 1) | (not keeps_flawed))
    keys.loc[rows.index[is_spare], "status"] = "undersampled"


def _balanced_together(rows: pd.DataFrame) -> pd.Series:
    """The strata that have one label can only be balanced against each other."""
    return rows.stratum.where(has_several_labels(rows), -1)


def _check_sides(keys: pd.DataFrame, settings: BalanceSettings) -> None:
    labels = {side: set(keys.label[keys.status == side].unique()) for side in SPLITS}
    check_sides(labels, by_step=bool(settings.steps))


def check_sides(labels: Mapping[str, set[int]], by_step: bool = False) -> None:
    """Refuse a split that is empty or has only one class, given the labels on each side. Solutions
    of one class may still have steps of both, so `by_step` leaves that to the gate."""
    for side in SPLITS:
        advice = "Add rows, or " + ("raise" if side == "holdout" else "lower") + " data.holdout."
        name = "held-out" if side == "holdout" else "training"
        if not labels[side]:
            raise BadInput(f"No {name} rows are left: the {side} split came out empty. {advice}")
        if len(classes := labels[side] - {NO_LABEL}) == 1 and not by_step:
            raise BadInput(f"The {name} rows are all of one class, label {min(classes)}. {advice}")
    if labels["holdout"] == {NO_LABEL} != labels["train"]:
        raise BadInput(f"None of the rows that have a label is held out. {advice}")


def _check_labels(settings: BalanceSettings, keys: pd.DataFrame) -> None:
    kinds = keys.label.eq(NO_LABEL).groupby(keys.member).nunique()
    for member in kinds.index[kinds > 1]:
        key = f"data.sources.{settings.shares[member].name}" if settings.shares else "data.path"
        raise BadInput(
            f"{key} mixes rows that have a label with rows that have none. "
            "To train on both kinds, name each in data.sources."
        )
    labels = set(keys.label.unique())
    if labels == {NO_LABEL} and settings.balance != "none":
        raise BadInput(
            f"data.balance is {settings.balance}, but the rows have no labels. "
            "Use the chat recipe, or --set data.balance=none"
        )
    if len(classes := labels - {NO_LABEL}) == 1 and not (settings.steps and classes == {0}):
        raise BadInput(f"Only one class is present: every row has label {min(classes)}.")
