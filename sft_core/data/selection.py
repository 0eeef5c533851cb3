"""Which rows are trained on and how often, which are held out, and which are dropped.

Every choice is made by hash, never by position or chance, so a row keeps its split (its `side`)
and its rank in the sampling order as the data grows. Only the hashes are held in memory.
"""

from collections.abc import Collection, Mapping
from typing import Self

import numpy as np
import pandas as pd

from sft_core.base.errors import BadInput
from sft_core.base.frozen import Frozen
from sft_core.config.settings import DataSettings
from sft_core.config.settings.data import Balance
from sft_core.data.ledger import FATES
from sft_core.data.tables import NO_LABEL, SPLITS

# Undersampling keeps the lowest ids. Times this odd number, they are in an unrelated order.
_ANOTHER_ORDER = np.uint64(0x9E3779B97F4A7C15)


class Share(Frozen):
    """How much of one of `data.sources` to train on."""

    name: str
    weight: float = 1
    max_rows: int | None = None


class Sampled(Frozen):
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
    sampled: tuple[Sampled, ...] | None = None

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        shares = tuple(
            Share(name=name, weight=source.weight, max_rows=source.max_rows)
            for name, source in data.sources.items()
        )
        sampled = tuple(
            Sampled(member=member, only_mixed=own.keep == "mixed", per_problem=own.per_problem)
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
        )


def decide(
    settings: BalanceSettings, keys: pd.DataFrame, contaminated: Collection[int] = ()
) -> pd.DataFrame:
    """The keys with each row's `fate`, and the `times` that it is seen in an epoch. The fate starts
    as the side of the row's file, and ends as `train`, `holdout`, or why the row is dropped."""
    shares = settings.shares or (Share(name="data"),)
    weights = pd.Series(np.array([share.weight for share in shares])[keys.member], keys.index)
    keys = keys.assign(fate=keys.fate.astype(pd.CategoricalDtype(list(FATES))), times=1)
    keys["copies"] = np.int32(1)
    _check_labels(settings, keys)
    _split(keys, settings.holdout)
    if settings.tuning:
        _split_for_tuning(keys, settings.tuning)
    sampled = settings.sampled or ()
    is_vote = (keys.fate == "holdout") & keys.member.isin([each.member for each in sampled])
    _tell_repeats_apart(keys, is_vote)
    _drop_repeats(keys)
    keys.loc[(keys.fate == "train") & keys.question.isin(contaminated), "fate"] = "contaminated"
    for each in sampled:
        _keep_samples(keys, each)
    _check_sides(keys)

    is_balanced, taken = settings.balance != "none", pd.Series(False, keys.index)
    # A row that several sources have goes to the one with the most weight that has room for it.
    for member in sorted(range(len(shares)), key=lambda member: -shares[member].weight):
        is_own = (keys.member == member) & keys.fate.isin(SPLITS)
        keys.loc[is_own & keys.id.isin(keys.id[taken]), "fate"] = "repeats"
        _cap(keys, is_own, shares[member].max_rows, is_balanced)
        taken |= is_own & keys.fate.isin(SPLITS)
    _weigh(keys, weights)
    _check_sides(keys)
    for side in {"none": (), "train": ("train",), "both": SPLITS}[settings.balance]:
        _undersample(keys, (keys.fate == side) & ~is_vote)
    _cap(keys, True, settings.max_rows, is_balanced)
    return keys


def is_held_out(groups: pd.Series, holdout: float) -> pd.Series:
    """Whether the split by hash holds each group out."""
    return groups < np.uint64(holdout * 2**64)


def is_for_tuning(groups: pd.Series, tuning: float) -> pd.Series:
    """The same for `data.tuning`. It has no relation to whether a group is held out."""
    return is_held_out(groups * _ANOTHER_ORDER, tuning)


def _split_for_tuning(keys: pd.DataFrame, tuning: float) -> None:
    """The gate's rows go unused, and some of the training groups are held out in their place."""
    keys.loc[keys.fate == "holdout", "fate"] = "gate"
    rest = keys[keys.fate == "train"].assign(group=lambda rest: rest.group * _ANOTHER_ORDER)
    _split(rest, tuning)
    keys.loc[rest.index, "fate"] = rest.fate
    if rest.fate.nunique() < len(SPLITS):
        raise BadInput(
            f"With data.tuning={tuning:g}, the {rest.group.nunique():,} training groups all fall "
            "on one side, and a trial needs some to train on and some to score. Add rows."
        )


def _split(keys: pd.DataFrame, holdout: float) -> None:
    """A source that has a validation split keeps to it. The others are split by hash."""
    given = keys[keys.fate == "holdout"]
    for member, held in given.groupby("member"):
        overlaps = keys.group.isin(held.group) | keys.id.isin(held.id)
        keys.loc[(keys.member == member) & (keys.fate == "train") & overlaps, "fate"] = "leak"
    is_picked = is_held_out(keys.group, holdout) & ~keys.member.isin(given.member.unique())
    if keys.member.nunique() == 1:
        keys.loc[is_picked, "fate"] = "holdout"
        return
    # Each source may put a question in another group. The first one's decides, and all follow.
    members = keys.groupby("question").member
    keys.loc[is_picked & (keys.member == members.transform("min")), "fate"] = "holdout"
    is_shared = members.transform("nunique") > 1
    while True:
        held = keys.fate == "holdout"
        follows = keys.group.isin(keys.group[held]) | keys.question.isin(
            keys.question[held & is_shared]
        )
        if not (follows := follows & (keys.fate == "train")).any():
            return
        keys.loc[follows, "fate"] = "holdout"


def _tell_repeats_apart(keys: pd.DataFrame, is_vote: pd.Series) -> None:
    """A held-out problem keeps all its samples, so each repeat among them gets an id of its own."""
    if is_vote.any():
        ids = keys.id[is_vote]
        earlier = ids.groupby(ids).cumcount() + ids.isin(keys.id[~is_vote])
        keys.loc[is_vote, "id"] = ids + earlier.astype("uint64")


def _keep_samples(keys: pd.DataFrame, settings: Sampled) -> None:
    def rows() -> pd.DataFrame:
        return keys[(keys.member == settings.member) & (keys.fate == "train")].sort_values("id")

    if settings.only_mixed:
        labels = rows().groupby("question").label.transform("nunique")
        keys.loc[labels.index[labels == 1], "fate"] = "unmixed"
    if settings.per_problem:
        turn = (own := rows()).groupby(["question", "label"]).cumcount()
        place = turn.groupby(own.question).rank(method="first")
        keys.loc[place.index[place > settings.per_problem], "fate"] = "over_per_problem"


def _drop_repeats(keys: pd.DataFrame) -> None:
    """Repeats within a source, and conflicts within the whole mix."""
    held = keys[keys.fate == "holdout"]
    keys.loc[held.index, "copies"] = (
        held.groupby(["id", "member"]).id.transform("size").astype("int32")
    )
    remaining = keys[keys.fate != "leak"].sort_values("group", kind="stable")
    keys.loc[remaining.index[remaining.duplicated(["id", "label", "member"])], "fate"] = "repeats"
    has_conflict = remaining.groupby("id").label.transform("nunique") > 1
    keys.loc[remaining.index[has_conflict], "fate"] = "conflict"


def _cap(keys: pd.DataFrame, among: pd.Series | bool, most: int | None, is_balanced: bool) -> None:
    if not most:
        return
    rows = keys[(keys.fate == "train") & among].sort_values(["group", "id"])
    if is_balanced and (has_label := rows.label != NO_LABEL).any():
        # Take from each class in turn. Rows without a label keep their share.
        times = rows.groupby("label").times
        turn, totals = times.cumsum() - rows.times, times.transform("sum")
        turn = turn.where(has_label, turn * totals[has_label].max() / totals)
        rows = rows.iloc[np.argsort(turn.to_numpy(), kind="stable")]
    keys.loc[rows.index[most:], "fate"] = "over_max_rows"


def _weigh(keys: pd.DataFrame, weights: pd.Series) -> None:
    """With a weight of 2.25, every row is seen twice, and a fixed quarter of them once more."""
    fraction, whole = np.modf(weights)
    draw = (keys.id.to_numpy() * _ANOTHER_ORDER >> np.uint64(11)) / 2**53
    keys["times"] = (whole + (draw < fraction)).where(keys.fate == "train", 1).astype("int32")
    keys.loc[keys.times == 0, "fate"] = "weighted_out"


def _undersample(keys: pd.DataFrame, among: pd.Series) -> None:
    """Until an epoch sees each label as often as the rarest. Rows without one all stay."""
    rows = keys.loc[among & (keys.label != NO_LABEL), ["id", "label", "times"]]
    rows = rows.sort_values("id")
    times = rows.groupby("label").times
    seen_before = times.cumsum() - rows.times
    keys.loc[rows.index[seen_before >= times.sum().min()], "fate"] = "undersampled"


def _check_sides(keys: pd.DataFrame) -> None:
    check_sides({side: set(keys.label[keys.fate == side].unique()) for side in SPLITS})


def check_sides(labels: Mapping[str, set[int]]) -> None:
    """Refuse a split that is empty or has only one class, given the labels on each side."""
    for side in SPLITS:
        advice = "Add rows, or " + ("raise" if side == "holdout" else "lower") + " data.holdout."
        name = "held-out" if side == "holdout" else "training"
        if not labels[side]:
            raise BadInput(f"No {name} rows are left: the {side} split came out empty. {advice}")
        if len(classes := labels[side] - {NO_LABEL}) == 1:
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
    if len(classes := labels - {NO_LABEL}) == 1:
        raise BadInput(f"Only one class is present: every row has label {min(classes)}.")
