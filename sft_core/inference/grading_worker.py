"""The worker that compares each solution's final answer with the right one."""

import json
import re
from statistics import fmean

from math_verify import parse, verify
from math_verify.errors import TimeoutException

from sft_core.host.workers import serve_job
from sft_core.inference.grading import GradingJob
from sft_core.store import Figures

# Two dollar signs delimit a formula. One alone, or one behind a backslash, is money.
_DELIMITED = re.compile(r"(?<!\\)\$.+(?<!\\)\$|\\boxed|\\\(|\\\[", re.DOTALL)


def is_right(solution: str, answer: str) -> bool | None:
    """None where that cannot be told: the reference does not parse, or a comparison times out."""
    if not _DELIMITED.search(answer):
        # Outside delimiters, math-verify would take the last number out of \frac{1}{2}.
        answer = "$" + re.sub(r"\\?\$", "", answer) + "$"
    try:
        reference = parse(answer, raise_on_error=True)
        given = parse(solution.replace(r"\$", ""), raise_on_error=True)
        if verify(reference, given, raise_on_error=True):
            return True
    except (TimeoutException, Exception):  # SymPy has no one kind.
        return None
    # What does not parse comes back as text, which can match but cannot be shown to differ.
    return None if all(isinstance(each, str) for each in reference) else False


def grade(job: GradingJob) -> Figures:
    answers = json.loads(job.answers.read_bytes())
    solutions = list(map(json.loads, job.solutions.read_bytes().splitlines()))
    grades = [is_right(each["text"], answers[each["problem"]]) for each in solutions]
    (job.output / "grades.json").write_text(json.dumps(grades))
    graded = [each for each in grades if each is not None]
    return {
        "accuracy": fmean(graded) if graded else 0.0,
        "ungradable": 1 - len(graded) / len(grades),
        "mean_tokens": fmean(each["tokens"] for each in solutions),
        "cut_off": fmean(each["cut_off"] for each in solutions),
    }


if __name__ == "__main__":
    serve_job(GradingJob, grade)
