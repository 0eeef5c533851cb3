import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import pytest

from sft_core.base.errors import Failure
from sft_core.serving.batching import Batcher, Pace
from sft_core.serving.queries import Answers, Query


class Echo:
    """A replica that keeps its batches, and answers only while its gate is open."""

    def __init__(self):
        self.batches, self.gate, self.called = [], threading.Event(), threading.Semaphore(0)

    def __call__(self, batch):
        self.batches.append([query.body for query in batch])
        self.called.release()
        assert self.gate.wait(30)
        if "fails" in self.batches[-1]:
            raise Failure("No device.")
        return Answers([{"said": query.body} for query in batch])


def queries(*bodies):
    return [Query(body, ord(body[0])) for body in bodies]


def test_rows_that_wait_are_joined_to_their_question_and_cancelled_ones_are_dropped():
    with closing(Batcher([echo := Echo()], Pace(rows=3, characters=99))) as batcher:
        batcher.submit(queries("z"))
        echo.called.acquire()
        orders = {
            body: batcher.submit(queries(body))
            for body in ("a1", "b1", "c1", "a2", "b2", "a3", "c2")
        }
        orders["b1"].cancel()
        echo.gate.set()
        batcher.drain()

    assert echo.batches == [["z"], ["a1", "a2", "a3"], ["b2", "c1", "c2"]]
    assert orders["c2"].result(0) == [{"said": "c2"}]


def test_a_batch_waits_for_more_rows_until_it_is_full():
    pace = Pace(rows=4, characters=99, quiet_seconds=60, longest_seconds=60)
    with closing(Batcher([echo := Echo()], pace)) as batcher:
        echo.gate.set()
        for body in ("a1", "a2", "a3"):
            batcher.submit(queries(body))
            assert not echo.called.acquire(timeout=0.02)
        batcher.submit(queries("a4")).result(30)

    assert echo.batches == [["a1", "a2", "a3", "a4"]]


def test_free_replicas_share_the_rows_by_whole_questions():
    replicas = [Echo(), Echo()]
    with closing(Batcher(replicas, Pace(rows=99, characters=999))) as batcher:
        order = batcher.submit(queries(*(f"{letter}{n}" for n in range(3) for letter in "abcd")))
        for each in replicas:
            assert each.called.acquire(timeout=30)
        for each in replicas:
            each.gate.set()
        order.result(30)

    letters = sorted("".join(body[0] for body in each.batches[0]) for each in replicas)
    assert letters == ["aaabbb", "cccddd"]


def test_a_failure_or_closing_leaves_no_caller_waiting():
    batcher = Batcher([echo := Echo()], Pace(rows=9, characters=99))
    failing = batcher.submit(queries("fails", "b"))
    echo.called.acquire()
    waiting = batcher.submit(queries("c"))
    batcher.close()
    echo.gate.set()

    assert str(failing.exception(30)) == "No device." and "closed" in str(waiting.exception(30))
    with pytest.raises(Failure, match="closed"):
        batcher.submit(queries("d"))


@pytest.mark.parametrize("seed", range(5))
def test_every_caller_gets_its_own_answers_in_order(seed):
    def call(number):
        random = Random(f"{seed} {number}")
        bodies = [f"{random.choice('abc')}{number}.{n}" for n in range(random.randint(0, 30))]
        rows = [row if random.random() < 0.9 else {"said": row.body} for row in queries(*bodies)]
        return [each["said"] for each in batcher.submit(rows).result(30)] == bodies

    replicas = [Echo() for _ in range(1 + seed % 3)]
    for each in replicas:
        each.gate.set()
    pace = Pace(rows=1 + 4 * seed, characters=50, quiet_seconds=0.001, longest_seconds=0.002)
    with closing(Batcher(replicas, pace)) as batcher, ThreadPoolExecutor(8) as threads:
        assert all(threads.map(call, range(60)))
