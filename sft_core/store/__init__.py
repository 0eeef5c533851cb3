"""What is kept in SFT_HOME: step outputs, run records and champions.

Every layer above speaks of cached work in the words that are exported here.
"""

from sft_core.store.home import Home
from sft_core.store.outputs import NOTHING, UNBUILT, Do, Figures, Output, Part, Work

__all__ = ["NOTHING", "UNBUILT", "Do", "Figures", "Home", "Output", "Part", "Work"]
