"""The report's plots, an SVG each so that they can wrap. No user's text goes into them."""

import base64
import io
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from sft_core.evaluation.gate import METRIC_NAMES
from sft_core.evaluation.metrics import is_labelled, voting
from sft_core.evaluation.metrics.calibration import curve
from sft_core.training.stats import HistoryPoint

OURS, THEIRS, GOOD, BAD = "#2563eb", "#94a3b8", "#15803d", "#c2410c"
_INCHES = (3.7, 3.0)
"""355 pixels wide, which a phone shows at full size, with labels of 13 pixels."""
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sft",
    "text.parse_math": False,
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "legend.frameon": False,
}


class Night(NamedTuple):
    started: datetime
    value: float
    promoted: bool


class Plot(NamedTuple):
    description: str
    url: str
    """An SVG, as a data URL."""


def plots(
    history: Sequence[HistoryPoint],
    ours: pd.DataFrame,
    theirs: pd.DataFrame,
    against: str,
    nights: Sequence[Night],
    gated: str,
) -> list[Plot]:
    metric = METRIC_NAMES[gated].capitalize()
    drawn = [plot("The loss by step", lambda axes: _loss(axes, history_table(history)))]
    if is_labelled(ours):
        drawn.append(plot("Calibration", lambda axes: _calibration(axes, ours, theirs, against)))
        if len(votes := voting.curve(ours)):
            drawn.insert(
                0, plot("Votes by the number of samples", lambda axes: _votes(axes, votes))
            )
    return [*drawn, plot(f"{metric} over past runs", lambda axes: _nights(axes, nights, metric))]


def plot(
    description: str, draw: Callable[[Axes], None], inches: tuple[float, float] = _INCHES
) -> Plot:
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=inches, layout="constrained")
        draw(figure.subplots())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(svg.getvalue()).decode()
    return Plot(description, f"data:image/svg+xml;base64,{encoded}")


def history_table(history: Sequence[HistoryPoint]) -> pd.DataFrame:
    """It has a column only for what the training logged."""
    return pd.DataFrame([point.model_dump(exclude_none=True) for point in history])


def _loss(axes: Axes, history: pd.DataFrame) -> None:
    for column, name, colour in (("loss", "training", OURS), ("eval_loss", "held out", BAD)):
        if column in history:
            points = history.dropna(subset=column)
            marker = "." if len(points) < 40 else None
            axes.plot(points.step, points[column], color=colour, label=name, marker=marker)
    axes.set(title="Loss", xlabel="step", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.legend()


def _calibration(axes: Axes, ours: pd.DataFrame, theirs: pd.DataFrame, against: str) -> None:
    axes.plot([0, 1], [0, 1], color="#cbd5e1", linestyle=":")
    for scores, name, colour in ((theirs, against.lower(), THEIRS), (ours, "this model", OURS)):
        bins = curve(scores)
        axes.plot(bins.forecast, bins.outcome, color=colour, label=name, linewidth=1)
        sizes = 8 + 150 * bins.rows / bins.rows.sum()
        axes.scatter(bins.forecast, bins.outcome, s=sizes, color=colour, zorder=3)
    axes.set(title="Calibration", xlabel="probability given", ylabel="share that came true")
    axes.legend(loc="upper left")


def _votes(axes: Axes, votes: pd.DataFrame) -> None:
    for column, name, colour, style in (
        ("oracle", "oracle", THEIRS, ":"),
        ("weighted_vote", "weighted vote", OURS, ".-"),
        ("best_of_n", "best of n", GOOD, ".--"),
        ("majority", "majority", BAD, ".-"),
    ):
        axes.plot(votes.index, votes[column], style, color=colour, label=name)
    axes.set(title="Questions answered rightly", xlabel="samples for each question")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    lowest, highest = axes.get_ylim()
    axes.set_ylim(lowest - (highest - lowest) / 3)  # Room for the legend.
    axes.legend(loc="lower center", ncols=2, columnspacing=1)


def _nights(axes: Axes, nights: Sequence[Night], metric: str) -> None:
    for promoted, name, colour, marker in (
        (True, "passed", GOOD, "o-"),
        (False, "refused", BAD, "x"),
    ):
        if points := [(at, n.value) for at, n in enumerate(nights) if n.promoted == promoted]:
            axes.plot(*zip(*points, strict=True), marker, color=colour, label=name, markersize=5)

    def date(at: float, _: int) -> str:
        return f"{nights[int(at)].started.astimezone():%d %b}" if 0 <= at < len(nights) else ""

    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(FuncFormatter(date))
    axes.set(title=f"{metric}, run by run", xlim=(-0.5, len(nights) - 0.5))
    axes.legend()
