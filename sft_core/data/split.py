"""Which side of the split each row is on, so that no group and no question is on both.

A group's hash gives its side, unless an earlier row has asked its first question. Then it follows
that row. So rows that are added after the others move none of them.
"""

import numpy as np
import pandas as pd


def is_held_out(groups: pd.Series, holdout: float) -> pd.Series:
    """Whether the split by hash holds each group out."""
    return groups < np.uint64(holdout * 2**64)


def split(keys: pd.DataFrame, holdout: float) -> None:
    """Change the `fate` of the training rows that are held out, or that can be on neither side.
    A source that has a validation split keeps to it. `same` is as `same_questions` gives it."""
    given = keys[keys.fate == "holdout"]
    for member, held in given.groupby("member"):
        overlaps = keys.group.isin(held.group) | keys.id.isin(held.id) | keys.same.isin(held.same)
        keys.loc[(keys.member == member) & (keys.fate == "train") & overlaps, "fate"] = "leak"
    rows = keys.loc[keys.fate == "train", ["group", "same", "member"]]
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
    keys.loc[rows.index[rows.group.isin(pairs.group[pairs.is_held])], "fate"] = "holdout"
    if crossing:
        is_crossing = pd.MultiIndex.from_frame(rows[["group", "same"]]).isin(
            pd.MultiIndex.from_frame(linked[["group", "same"]].iloc[crossing])
        )
        keys.loc[rows.index[is_crossing], "fate"] = "crossing"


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
