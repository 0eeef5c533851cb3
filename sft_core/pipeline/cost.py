"""For `sft plan`: what the next training will cost."""

from typing import Literal

from pydantic import computed_field

from sft_core.base.frozen import Frozen
from sft_core.config.recipe import Resolved
from sft_core.pipeline.tracks import earlier_runs
from sft_core.store import Home


class TrainingCost(Frozen):
    mode: Literal["full", "incremental"]
    mode_because: str
    tokens: int
    """0 if the training is cached. A checkpoint or `train.patience` may leave fewer."""
    full_tokens: int
    tokens_per_second: float | None
    """None until the recipe has trained this model."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def minutes(self) -> float | None:
        return self._minutes(self.tokens)

    def describe(self) -> str:
        if not self.tokens:
            return "Cost: nothing is left to train."
        text = f"Cost: {self._in_words(self.tokens)}"
        if self.tokens_per_second:
            text += f", at the last training's {self.tokens_per_second:,.0f} tokens a second."
        else:
            text += ". How many minutes that is shows once this recipe has trained."
        if self.mode == "incremental":
            text += f" If the gate refuses it, a full training: {self._in_words(self.full_tokens)}."
        return text

    def _minutes(self, tokens: int) -> float | None:
        return round(tokens / self.tokens_per_second / 60, 2) if self.tokens_per_second else None

    def _in_words(self, tokens: int) -> str:
        if (minutes := self._minutes(tokens)) is None:
            return f"{tokens:,} tokens"
        about = f"about {minutes:,.{int(minutes < 10)}f}" if minutes >= 0.1 else "under 0.1"
        return f"{tokens:,} tokens in {about} minutes"


def last_speed(home: Home, resolved: Resolved) -> float | None:
    """Tokens a second in the recipe's last training of this model, on this track if it has one."""
    runs = (
        run
        for run in earlier_runs(home, resolved)
        if run.settings and run.settings["model"]["name"] == resolved.recipe.model.name
    )
    return next(filter(None, (run.training.get("tokens_per_second") for run in runs)), None)
