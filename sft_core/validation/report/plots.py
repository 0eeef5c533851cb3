"""The report's three plots, as one SVG. No user's text goes into them."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from sft_core.validation.metrics import is_labelled
from sft_core.validation.metrics.calibration import curve

_OURS, _THEIRS, _GOOD, _BAD = "#2563eb", "#94a3b8", "#15803d", "#c2410c"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sft",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Night:
    started: datetime
    value: float
    promoted: bool


def plots(
    history: Sequence[dict[str, float]],
    ours: pd.DataFrame,
    theirs: pd.DataFrame,
    against: str,
    nights: Sequence[Night],
) -> str:
    """As a data URL."""
    labelled, svg = is_labelled(ours), io.BytesIO()
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(11, 3.2), layout="constrained")
        first, *middle, last = figure.subplots(1, 3 if labelled else 2)
        _loss(first, pd.DataFrame(history))
        for axes in middle:
            _calibration(axes, ours, theirs, against)
        _nights(last, nights, "Balanced accuracy" if labelled else "Loss per byte")
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _loss(axes: Axes, history: pd.DataFrame) -> None:
    for column, name, colour in (("loss", "training", _OURS), ("eval_loss", "held out", _BAD)):
        if column in history:
            points = history.dropna(subset=column)
            marker = "." if len(points) < 40 else None
            axes.plot(points.step, points[column], color=colour, label=name, marker=marker)
    axes.set(title="Loss", xlabel="step", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()


def _calibration(axes: Axes, ours: pd.DataFrame, theirs: pd.DataFrame, against: str) -> None:
    axes.plot([0, 1], [0, 1], color="#cbd5e1", linestyle=":")
    for scores, name, colour in ((theirs, against.lower(), _THEIRS), (ours, "this model", _OURS)):
        bins = curve(scores)
        axes.plot(bins.forecast, bins.outcome, color=colour, label=name, linewidth=1)
        sizes = 8 + 150 * bins.rows / bins.rows.sum()
        axes.scatter(bins.forecast, bins.outcome, s=sizes, color=colour, zorder=3)
    axes.set(title="Calibration", xlabel="probability given", ylabel="share that came true")
    axes.legend(loc="upper left")


def _nights(axes: Axes, nights: Sequence[Night], metric: str) -> None:
    for promoted, name, colour, marker in (
        (True, "passed", _GOOD, "o-"),
        (False, "refused", _BAD, "x"),
    ):
        if points := [(at, n.value) for at, n in enumerate(nights) if n.promoted == promoted]:
            axes.plot(*zip(*points, strict=True), marker, color=colour, label=name, markersize=5)

    def date(at: float, _: int) -> str:
        return f"{nights[int(at)].started.astimezone():%d %b}" if 0 <= at < len(nights) else ""

    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(FuncFormatter(date))
    axes.set(title=f"{metric}, run by run", xlim=(-0.5, len(nights) - 0.5))
    axes.legend()
