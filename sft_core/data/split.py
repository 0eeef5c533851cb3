"""Which side of the split each row is on, so that no group and no question is on both.

A group's hash gives its side, unless an earlier row has asked its first question. Then it follows
that row. So rows that are added after the others move none of them.

A *stratum* is a set of rows within which a row's origin says nothing about its label. A model can
often tell an origin by its style, and if one has more right solutions than another, that alone
earns accuracy. So labels are balanced, and models compared, within strata.
"""

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from sft_core.data.tables import NO_LABEL

# How often origins that are alike may be taken for different strata.
_RISK = 0.001
# Origins whose shares of each label agree to this are one stratum, so that small files add up.
_STEP = 0.02


# Undersampling keeps the lowest ids. Times this odd number, they are in an unrelated order.
ANOTHER_ORDER = np.uint64(0x9E3779B97F4A7C15)


def is_held_out(groups: pd.Series, holdout: float) -> pd.Series:
    """Whether the split by hash holds each group out."""
    return groups < np.uint64(holdout * 2**64)


def is_for_tuning(groups: pd.Series, tuning: float) -> pd.Series:
    """Whether each group is for `data.tuning`. It has no relation to whether it is held out."""
    return is_held_out(groups * ANOTHER_ORDER, tuning)


def split(keys: pd.DataFrame, holdout: float) -> None:
    """Change the `status` of the training rows that are held out, or that can be on neither side.
    A source that has a validation split keeps to it. `same` is as `same_questions` gives it."""
    given = keys[keys.status == "holdout"]
    for member, held in given.groupby("member"):
        overlaps = keys.group.isin(held.group) | keys.id.isin(held.id) | keys.same.isin(held.same)
        keys.loc[(keys.member == member) & (keys.status == "train") & overlaps, "status"] = "leak"
    rows = keys.loc[keys.status == "train", ["group", "same", "member"]]
    is_picked = is_held_out(rows.group, holdout) & ~rows.member.isin(given.member.unique())
    pairs = rows.assign(is_held=is_picked).drop_duplicates(["group", "same"])
    is_alone = ~pairs.group.duplicated(keep=False)
    pairs["is_held"] = pairs.groupby("group").is_held.transform("first")
    is_given = pairs.group.isin(given.group) | (is_alone & pairs.same.isin(given.same))
    pairs["is_held"] |= is_given

    is_shared = pairs.same.duplicated(keep=False) | pairs.same.isin(given.same)
    linked = pairs.assign(is_given=is_given)[pairs.group.isin(pairs.group[is_shared])]
    sides, crossing = _sides(linked, set(given.same.tolist()))
    pairs.loc[linked.index, "is_held"] = sides
    keys.loc[rows.index[rows.group.isin(pairs.group[pairs.is_held])], "status"] = "holdout"
    if crossing:
        is_crossing = pd.MultiIndex.from_frame(rows[["group", "same"]]).isin(
            pd.MultiIndex.from_frame(linked[["group", "same"]].iloc[crossing])
        )
        keys.loc[rows.index[is_crossing], "status"] = "crossing"


def _sides(pairs: pd.DataFrame, given: set[int]) -> tuple[np.ndarray, list[int]]:
    """Whether each pair's group is held out, and the places of those whose question is not on that
    side. A validation split's question takes no other question with it."""
    groups, questions, crossing = dict[int, bool](), dict[int, bool](), []
    columns = (pairs[name].tolist() for name in ("group", "same", "is_held", "is_given"))
    for place, (group, question, is_held, is_given) in enumerate(zip(*columns, strict=True)):
        side = groups.setdefault(group, is_given or questions.get(question, is_held))
        if side != (question in given or questions.setdefault(question, side)):
            crossing.append(place)
    return np.array([groups[each] for each in pairs.group.tolist()], bool), crossing


def pooled(rows: pd.DataFrame) -> pd.DataFrame:
    """The `group` and `question` under which to score these rows. Those that ask the same are one
    question, and no more evidence than one group is, in whatever words they ask it."""
    is_alone = rows.groupby("group").same.transform("nunique") == 1
    firsts = rows.groupby("same")[["group", "question"]].transform("first")
    return firsts.assign(group=firsts.group.where(is_alone, rows.group))


def strata_of(keys: pd.DataFrame) -> pd.Series:
    """Each source is a stratum. Its files and generators are too, if their labels differ by more
    than chance. Mostly they are mere shards, whose number should not change what is trained on."""
    strata = keys.member.astype("int32")
    labelled = keys.loc[keys.label != NO_LABEL, ["source", "generator", "same", "label"]]
    for _, rows in labelled.groupby([keys.member, keys.status], observed=True):
        origins = rows.groupby(["source", "generator"]).ngroup()
        if not origins.any():
            continue
        counts = rows.groupby([origins, rows.label]).size().unstack(fill_value=0)
        shares = counts.div(counts.sum(axis=1), axis=0)
        is_far = (shares - counts.sum() / len(rows)).abs().max(axis=None) > _STEP
        if (
            is_far
            and min(_chance(rows, origins, each) for each in shares) < _RISK / shares.shape[1]
        ):
            steps = np.ceil(shares.to_numpy() / _STEP - 1e-9)  # One label alone has its own step.
            places = np.unique(steps, axis=0, return_inverse=True)[1]
            strata[rows.index] = (strata.max() + 1 + places[origins]).astype("int32")
    return strata


def _chance(rows: pd.DataFrame, origins: pd.Series, label: int) -> float:
    """How likely origins are to differ this much in a label's share, all of them or any one, if
    they are alike. The solutions to a question resemble each other, so questions count."""
    excess = (rows.label == label) - (rows.label == label).mean()
    cells = excess.groupby([origins.rename("origin"), rows.same]).sum()
    by_question, size = cells.groupby("same"), origins.value_counts(normalize=True).sort_index()
    own, crossed = (
        (cells * each).groupby("origin").sum() for each in (cells, by_question.transform("sum"))
    )
    variances = own - 2 * size * crossed + size**2 * (by_question.sum() ** 2).sum()
    squares = cells.groupby("origin").sum() ** 2 / variances.clip(lower=1e-9)
    count = len(squares)
    return min(chdtrc(count - 1, squares.mean() * (count - 1)), count * chdtrc(1, squares.max()))


def has_several_labels(rows: pd.DataFrame) -> pd.Series:
    """For each row, whether its stratum has more than one label among these rows."""
    return rows.groupby("stratum").label.transform("nunique") > 1
