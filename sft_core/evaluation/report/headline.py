"""The report's headline. The page is written before publishing, which may fail or be left out."""

from sft_core.store.runs import Decision

_PENDING, _PROMOTED = "Would be promoted", "Promoted"


def headline(decision: Decision) -> str:
    return _PENDING if decision.promoted else "Not promoted"


def as_promoted(page: str) -> str:
    """Once the champion has moved. A user's text is escaped, so it cannot hold these tags."""
    for closing in ("</title>", "</h1>"):
        page = page.replace(_PENDING + closing, _PROMOTED + closing)
    return page
