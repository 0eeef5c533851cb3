"""A report's plots, an SVG each so that they can wrap.

matplotlib takes a second to load, so it is imported only when a plot is rendered.
"""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

OURS, THEIRS, GOOD, BAD = "#2563eb", "#94a3b8", "#15803d", "#c2410c"
NARROW = (3.7, 3.0)
"""In inches. That is 355 pixels wide, which a phone shows at full size, with labels of 13."""
WIDE = (5.4, 3.3)

_MOST_MARKED_POINTS = 39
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


@dataclass(frozen=True)
class Plot:
    description: str
    draw: Callable[["Axes"], None]
    inches: tuple[float, float] = NARROW

    @cached_property
    def url(self) -> str:
        """The SVG as a data URL. It is drawn once, however many renderers show it."""
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        svg = io.BytesIO()
        with rc_context(_STYLE):  # type: ignore[arg-type]
            figure = Figure(figsize=self.inches, layout="constrained")
            self.draw(figure.subplots())
            figure.savefig(svg, format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


@dataclass(frozen=True)
class LossCurve:
    by_step: Mapping[int, float]
    colour: str
    label: str | None
    line: str = "solid"


def loss_plot(title: str, curves: Sequence[LossCurve], inches: tuple[float, float]) -> Plot:
    """A curve without points is left out."""

    def draw(axes: "Axes") -> None:
        drawn = [curve for curve in curves if curve.by_step]
        for curve in drawn:
            axes.plot(
                list(curve.by_step),
                list(curve.by_step.values()),
                color=curve.colour,
                label=curve.label,
                linestyle=curve.line,
                marker="." if len(curve.by_step) <= _MOST_MARKED_POINTS else None,
            )
        axes.update_datalim([(0, 0)], updatex=False)  # Or a flat curve would lie on the top edge.
        axes.autoscale_view()
        axes.set(title=title, xlabel="step", ylim=(0, None))
        tick_whole_numbers(axes, 6, steps=[1, 2, 5, 10])
        axes.legend(ncols=2 if sum(bool(curve.label) for curve in drawn) > 5 else 1)

    return Plot("The loss by step", draw, inches)


def tick_whole_numbers(axes: "Axes", most: int, **options: Any) -> None:
    """Put the ticks of the x axis at whole numbers. `options` are those of `MaxNLocator`."""
    from matplotlib.ticker import MaxNLocator

    axes.xaxis.set_major_locator(MaxNLocator(most, integer=True, **options))
