"""Graders by themselves, with no samples and no steps."""

from sft_core.config.settings import DataSettings
from sft_core.data.problem_format import ProblemFormat
from sft_core.data.source import Source
from sft_core.grading.choice import grader_of
from sft_core.grading.grader import Attempt


def grader_for(home, **sample):
    return grader_of(home, DataSettings(path="unused", sample={"models": "one", **sample}), "data")


def problem_for(kind, **row):
    source = Source.of(DataSettings(path="unused")).but(graded_by=kind)
    return ProblemFormat(source).read("train", 1, 1, {"question": "What is 2 + 3?", **row})[2]


def grades_by(grader, solutions, **row):
    problem = problem_for(grader.kind, **row)
    with grader.open():
        return grader.grade([Attempt(each, problem) for each in solutions])
