"""The worker that compares each solution's final answer with the right one."""

import json
from statistics import fmean

from math_verify import parse, verify

from sft_core.store.outputs import Figures
from sft_core.validation.reasoning.grading import GradingJob
from sft_core.workers import serve_job


def is_right(solution: str, answer: str) -> bool:
    # Outside delimiters, math-verify would take the last number out of \frac{1}{2}.
    is_delimited = "$" in answer or "\\boxed" in answer
    return bool(verify(parse(answer if is_delimited else f"${answer}$"), parse(solution)))


def grade(job: GradingJob) -> Figures:
    answers = json.loads(job.answers.read_bytes())
    solutions = list(map(json.loads, job.solutions.read_bytes().splitlines()))
    grades = [is_right(each["text"], answers[each["problem"]]) for each in solutions]
    (job.output / "grades.json").write_text(json.dumps(grades))
    return {
        "accuracy": fmean(grades),
        "mean_tokens": fmean(each["tokens"] for each in solutions),
        "cut_off": fmean(each["cut_off"] for each in solutions),
    }


if __name__ == "__main__":
    serve_job(GradingJob, grade)
