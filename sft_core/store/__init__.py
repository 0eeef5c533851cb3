"""What is kept in SFT_HOME: step outputs, run records and champions."""

from sft_core.store.home import Home
from sft_core.store.outputs import NOTHING, UNBUILT, Do, Figures, Output, Part, Stats, Work

__all__ = ["NOTHING", "UNBUILT", "Do", "Figures", "Home", "Output", "Part", "Stats", "Work"]
