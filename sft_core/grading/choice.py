"""Which `Grader` a source's `sample.grader` means. A new kind is a module, and a line here."""

from collections.abc import Callable

from sft_core.config.settings import DataSettings
from sft_core.config.settings.data import GraderKind, SampleSettings
from sft_core.grading.code import CodeGrader
from sft_core.grading.comparer import AnswerGrader
from sft_core.grading.function import FunctionGrader
from sft_core.grading.grader import Grader, Ungraded
from sft_core.grading.judge import Judge
from sft_core.store import Home

_GRADERS: dict[GraderKind, Callable[[Home, str, SampleSettings], Grader]] = {
    "answer": lambda *_: AnswerGrader(),
    "function": FunctionGrader,
    "tests": CodeGrader,
    "judge": Judge,
    "none": lambda *_: Ungraded(),
}


def grader_of(home: Home, data: DataSettings, source: str) -> Grader:
    settings = data.sampling[source]
    return _GRADERS[settings.grader_kind](home, data.sample_key(source), settings)
