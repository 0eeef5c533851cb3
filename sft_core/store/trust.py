"""`Trust`: what validation found out about a verifier that its callers need to know."""

import math

import numpy as np
from pydantic import Field, JsonValue

from sft_core.base.frozen import Document, Frozen
from sft_core.config.settings import ValidationSettings
from sft_core.config.settings.validation import SCORING
from sft_core.store.runs import Metrics

TRUST_FILE = "trust.json"
"""In an exported folder. Like the card, it may be brought up to date while the weights stay."""


class Calibration(Frozen):
    """From a verdict's log-odds to the chance that its solution is right, and to `accept`."""

    log_odds: tuple[float, ...]
    chances: tuple[float, ...]
    """The corners of a rising line, which is level beyond its ends."""
    precision: float | None = None
    """The one that `accept` must have."""
    threshold: float | None = None
    """The least log-odds at which it is shown to. None if there are none."""

    def fields_for(self, log_odds: float) -> dict[str, float | bool]:
        """What a prediction gains."""
        chance = float(np.interp(log_odds, self.log_odds, self.chances))
        least = math.inf if self.threshold is None else self.threshold
        accept = chance > 0.5 if self.precision is None else log_odds >= least
        return {"calibrated": chance, "accept": accept}


class Trust(Document):
    model: str
    """The id of the model that it is about."""
    settings: tuple[float | None, float | None]
    """`validation.prior` and `validation.precision`, as they were."""
    scoring: dict[str, JsonValue] = Field(default={}, exclude_if=lambda scoring: not scoring)
    """As `scoring_settings` gave them. The calibration is of the scores under these."""
    calibration: Calibration | None
    metrics: Metrics
    """Of the blind baseline, the probes and the calibration."""
    absent: dict[str, str] = {}
    """Why each probe that has no figure does not apply."""


def trust_settings(validation: ValidationSettings) -> tuple[float | None, float | None]:
    return validation.prior, validation.precision


def scoring_settings(validation: ValidationSettings) -> dict[str, JsonValue]:
    """Those that change a score, unless they are at their defaults."""
    return validation.model_dump(mode="json", include=SCORING)
