"""`make chaos`, with a judge. After each fault the run ends with every solution graded rightly, and
no reply that was stored is asked for again."""

import time
from collections import Counter
from contextlib import ExitStack

import pytest

from sft_core.store.samples import BANK, opened_bank
from tests.chaos.test_sampling import IMPATIENT
from tests.support.chat_api import ChatApi, judging
from tests.support.commands import User, wait_for
from tests.support.faults import Page, Window
from tests.support.rows import write_jsonl
from tests.support.solvers import sums

pytestmark = pytest.mark.slow

PROBLEMS = 600


def slowly(request):
    time.sleep(0.2)
    return judging(request)


class Court(ExitStack):
    def __init__(self, folder, model):
        super().__init__()
        self.user, self.judges = User(folder, **IMPATIENT), []
        teacher, judge = self.enter_context(ChatApi()), self.start_judge(0)
        write_jsonl(folder / "problems.jsonl", sums(PROBLEMS))
        sample = {"models": "big", "endpoint": teacher.url, "api": "chat", "samples": 1}
        sample |= {"keep": "all", "grader": "judge", "judge": {"endpoint": judge.url, "model": "a"}}
        data = {"path": "problems.jsonl", "sample": sample}
        self.user.recipe("sums", data=data, model={"name": str(model), "dtype": "float32"})

    def start_judge(self, port):
        self.judges.append(self.enter_context(ChatApi(slowly, port)))
        return self.judges[-1]

    def start(self):
        self.run = self.user.start("sft", "run", "sums.yaml", "--until", "grade")
        self.callback(self.run.kill)

    def replies(self):
        """How many are stored. The other bank has the teacher's samples."""
        sizes = []
        for file in self.user.home.glob(f"samples/*/{BANK}"):
            with opened_bank(file) as bank:
                sizes.append(len(bank))
        return min(sizes) if len(sizes) == 2 else 0

    def asked(self):
        return Counter(str(it["messages"]) for judge in self.judges for it in judge.requests)

    def assert_graded(self, lost=0):
        """`lost` replies may have been under way at the fault."""
        assert self.run.wait(300) == 0
        [figures] = (it.figures for it in self.user.records()[0].steps if it.name == "grade")
        agreement = figures["sources"]["data"]["agreement"]["answers"]

        assert (
            figures["right"] + figures["wrong"] == len(self.asked()) == self.replies() == PROBLEMS
        )
        assert agreement == {"solutions": PROBLEMS, "accepts_wrong": 0, "rejects_right": 0}
        assert self.asked().total() <= PROBLEMS + lost


@pytest.fixture
def court(tmp_path, model_folder):
    with Court(tmp_path, model_folder()) as court:
        court.start()
        wait_for(lambda: court.replies() > 30, every=0.02)
        yield court


@pytest.mark.parametrize(
    "faults",
    [["stalled"] * 5, [Window(3)], [429] * 100, [500, "dropped", Page(502), 503] * 10],
    ids=["stalls", "limits for a while", "limits often", "errs"],
)
def test_a_judge_that_misbehaves_is_asked_for_nothing_twice(court, faults):
    court.judges[0].faults["chat"] = faults
    court.assert_graded()

    assert court.judges[0].met


def test_a_judge_that_dies_and_comes_back(court):
    court.judges[0].__exit__()
    time.sleep(2)
    stored = court.replies()
    again = court.start_judge(court.judges[0].server_port)
    court.assert_graded()

    assert len(again.requests) == PROBLEMS - stored > 0


def test_a_judge_that_stays_dead_fails_the_run_and_the_next_goes_on(court):
    court.judges[0].__exit__()
    assert court.run.wait(300) == 1
    assert "judge: the server is not available" in court.user.records()[0].error
    stored, again = court.replies(), court.start_judge(court.judges[0].server_port)
    court.start()
    court.assert_graded()

    assert len(again.requests) == PROBLEMS - stored > 0


def test_a_run_that_is_killed_loses_only_the_replies_under_way(court):
    court.run.kill()
    wait_for(lambda: not court.user.processes())
    time.sleep(0.5)
    stored, before = court.replies(), court.asked().total()
    court.start()
    court.assert_graded(lost=before - stored)
