"""`make chaos`, in the sample and grade steps. After each fault the run ends with every sample
present once, and none that was stored before the fault is made again."""

import json
import os
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from random import Random

import pytest

from sft_core.store.samples import BANK
from tests.support.commands import User, wait_for
from tests.support.faults import Page, Window
from tests.support.rows import write_jsonl
from tests.support.solvers import Solvers, sums

pytestmark = pytest.mark.slow

PROBLEMS, SAMPLES = 800, 4
IMPATIENT = {"SFT_TIMEOUT_SECONDS": "0.1", "SFT_RETRY_SECONDS": "0.5,1,2,4,8"}


def slowly(_model, total, random):
    """In formulas, so that grading needs its subprocesses."""
    time.sleep(0.05)
    return f"\\boxed{{\\frac{{{2 * total + random.choice((0, 0, 1))}}}{{\\sqrt4}}}}", "stop"


class Host(ExitStack):
    def __init__(self, folder, model):
        super().__init__()
        self.user, self.endpoint = User(folder, **IMPATIENT), None
        self.start_endpoint(0)
        self.callback(lambda: self.endpoint.__exit__())
        write_jsonl(folder / "problems.jsonl", sums(PROBLEMS))
        sample = {"models": str(model), "samples": SAMPLES, "max_tokens": 24}
        settings = {"model": {"name": str(model), "dtype": "float32"}}
        self.user.recipe("sums", data={"path": "problems.jsonl", "sample": sample}, **settings)

    def boot(self):
        server = self.user.serve("sums.yaml")
        self.callback(lambda: (server.terminate(), server.wait()))
        self.standing = len(self.user.processes())

    def start_endpoint(self, port):
        earlier, self.endpoint = self.endpoint, Solvers(port)
        self.endpoint.solve = slowly
        self.endpoint.sign()
        if earlier:
            self.endpoint.written, self.endpoint.serials = earlier.written, earlier.serials

    def start(self, by_endpoint=True):
        for folder in ("samples", "outputs/sample", "outputs/grade"):
            shutil.rmtree(self.user.home / folder, ignore_errors=True)
        self.endpoint.written.clear()
        overrides = {"data.sample.endpoint": self.endpoint.origin if by_endpoint else None}
        deployment = self.user.api.get("/deployments/name/sft/sums").json()["id"]
        run = {"parameters": {"until": "grade", "overrides": overrides}}
        made = self.user.api.post(f"/deployments/{deployment}/create_flow_run", json=run)
        self.id = made.raise_for_status().json()["id"]

    @property
    def record(self):
        return next((each for each in self.user.records() if each.id == self.id), None)

    def stored(self):
        for file in self.user.home.glob(f"samples/*/{BANK}"):
            with suppress(sqlite3.Error), closing(sqlite3.connect(file)) as bank:
                return set(bank.execute("SELECT prompt, number, text FROM samples"))
        return set()

    def reach(self, random):
        """Some moment of the sampling."""
        count = random.uniform(0.05, 0.5) * PROBLEMS * SAMPLES
        wait_for(lambda: len(self.stored()) > count, every=0.02)

    def kill(self, *words):
        def find():
            return [p for p in self.user.processes(*words) if "guard.py" not in str(p.cmdline())]

        wait_for(find, every=0.01)[0].kill()

    def finish(self, retry=False):
        """The figures of the two steps, and the rows. Without `retry`, nobody helps the run."""

        def has_ended():
            if (state := self.user.state_of(self.id)) == "Failed":
                assert retry, self.record.error
                self.user.set_state(self.id, "SCHEDULED")
            return state == "Completed" and self.record.state == "completed"

        wait_for(has_ended, 300)
        wait_for(lambda: len(self.user.processes()) <= self.standing, 30)
        sampled, graded = self.record.steps[1:3]
        files = (graded.output / name for name in ("solutions.jsonl", "unused.jsonl"))
        rows = [json.loads(line) for file in files for line in Path(file).read_bytes().splitlines()]
        assert (
            len({(row["question"], row["sample"]) for row in rows})
            == len(rows)
            == PROBLEMS * SAMPLES
        )
        return sampled.figures, graded.figures, rows

    def assert_unharmed(self, before, retry=False):
        _, graded, rows = self.finish(retry)
        texts = {text for *_, text in before}
        finished = {row["question"][8:-1] for row in rows if row["solution"] in texts}

        assert before <= self.stored() and len({row["solution"] for row in rows}) == len(rows)
        assert {n for (_, terms), n in self.endpoint.written.items() if terms in finished} == {
            SAMPLES
        }
        assert graded["right"] + graded["wrong"] == len(rows)
        assert all(
            row["label"] == (f"{{{2 * int(row['answer'])}}}{{" in row["solution"]) for row in rows
        )


@pytest.fixture(scope="module")
def host(tmp_path_factory, model_folder):
    with Host(tmp_path_factory.mktemp("sampling"), model_folder()) as host:
        host.boot()
        yield host


@pytest.fixture
def random(request):
    return Random(request.node.name + os.environ.get("SFT_CHAOS_SEED", ""))


@pytest.mark.parametrize(
    "faults",
    [["stalled"] * 3, ["stalled"] * 64, [Window(2)], [Page(502), "dropped", "cut", "lost"] * 5],
    ids=["a few stall", "all stall", "rate limit", "errors"],
)
def test_an_endpoint_that_falters_costs_only_time(host, random, faults):
    host.start()
    host.reach(random)
    before, host.endpoint.faults["complete"] = host.stored(), list(faults)

    host.assert_unharmed(before)
    assert not host.endpoint.faults["complete"]


@pytest.mark.parametrize("for_long", [False, True])
def test_an_endpoint_that_dies_gives_no_wrong_solution(host, random, for_long):
    host.start()
    host.reach(random)
    host.endpoint.__exit__()
    before = host.stored()
    if for_long:
        wait_for(lambda: host.user.state_of(host.id) == "Failed")
        assert "data.sample: the server is not available" in host.record.error
    else:
        time.sleep(3)
    host.start_endpoint(host.endpoint.server_port)

    host.assert_unharmed(before, retry=for_long)


@pytest.mark.parametrize("moment", range(2))
def test_killing_the_flow_while_it_samples_loses_only_the_requests_in_flight(host, random, moment):
    host.endpoint.faults["complete"] = [429]  # Which holds them to the first 64.
    host.start()
    host.reach(random)
    host.kill("prefect.", "engine")
    before = host.stored()

    host.assert_unharmed(before)
    assert len(before) < PROBLEMS * SAMPLES
    assert host.endpoint.written.total() <= (PROBLEMS + 64) * SAMPLES


@pytest.mark.parametrize("victim", [("prefect.", "engine"), ("sandbox import serve",)], ids=str)
def test_a_kill_while_grading_samples_nothing_and_mislabels_nothing(host, random, victim):
    # Hundreds of requests at once can outlast `IMPATIENT` on two cores, and would be made again.
    host.endpoint.faults["complete"] = [429]
    host.start()
    wait_for(lambda: host.record and host.record.step == "grade", every=0.02)
    time.sleep(random.uniform(0.5, 1.5))
    host.kill(*victim)

    host.assert_unharmed(host.stored())
    assert host.endpoint.written.total() == PROBLEMS * SAMPLES


@pytest.mark.parametrize("victim", [("prefect.", "engine"), ("sft-replica",)], ids=str)
def test_a_kill_while_our_own_engine_samples_repeats_no_finished_sample(host, random, victim):
    host.start(by_endpoint=False)
    host.reach(random)
    host.kill(*victim)
    before = host.stored()
    sampled, _, _ = host.finish()

    assert before <= host.stored() and 0 < sampled["sampled"] <= PROBLEMS * SAMPLES - len(before)
