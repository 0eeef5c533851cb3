"""`Batcher`: gathers the rows of many callers into batches, and hands them to free replicas.

Rows wait by group, oldest group first. So a solution joins the others to its question that are
still waiting, whoever sent them, and their common prefix is computed once.
"""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

from sft_core.base.errors import Failure
from sft_core.objectives.base import Prediction
from sft_core.serving.queries import Answers, Asked, Query


class Pace(NamedTuple):
    rows: int
    characters: int
    """A batch stops growing at either. A larger one would only keep later callers waiting."""
    quiet_seconds: float = 0
    """A batch that is not full waits until no row has come for this long,"""
    longest_seconds: float = 0
    """or until its first row has waited this long."""


class Order(Future[list[Prediction]]):
    """The predictions for one caller's rows. Cancelling it drops those that are still waiting."""

    def __init__(self, rows: Sequence[Asked]) -> None:
        super().__init__()
        self._found = {at: row for at, row in enumerate(rows) if not isinstance(row, Query)}
        self._size = len(rows)
        self._finish_if_whole()

    @property
    def answered(self) -> int:
        return len(self._found)

    def fill(self, index: int, prediction: Prediction | Failure) -> None:
        if isinstance(prediction, Failure):
            self.fail(prediction)
        else:
            self._found[index] = prediction
            self._finish_if_whole()

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.set_exception(error)

    def _finish_if_whole(self) -> None:
        if self.answered == self._size:
            with suppress(InvalidStateError):
                self.set_result([self._found[index] for index in range(self._size)])


class _Item(NamedTuple):
    order: Order
    place: int
    query: Query


class Batcher:
    def __init__(self, replicas: Sequence[Callable[[list[Query]], Answers]], pace: Pace) -> None:
        self._pace, self._replicas = pace, len(replicas)
        self._changed = threading.Condition()
        self._groups: OrderedDict[int, deque[_Item]] = OrderedDict()
        self._waiting = self._busy = 0
        self._first_arrival = self._last_arrival = 0.0
        self._is_closed = False
        for replica in replicas:
            threading.Thread(target=self._feed, args=[replica], daemon=True).start()

    def submit(self, rows: Sequence[Asked]) -> Order:
        order = Order(rows)
        with self._changed:
            if self._is_closed:
                raise Failure("The model has been closed.")
            self._last_arrival = time.monotonic()
            if not self._waiting:
                self._first_arrival = self._last_arrival
            for place, row in enumerate(rows):
                if isinstance(row, Query):
                    self._groups.setdefault(row.group, deque()).append(_Item(order, place, row))
                    self._waiting += 1
            self._changed.notify_all()
        return order

    def drain(self) -> None:
        """Wait until every row has been answered."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._busy))

    def close(self) -> None:
        with self._changed:
            for order in {item.order for items in self._groups.values() for item in items}:
                order.fail(Failure("The model has been closed."))
            self._groups.clear()
            self._waiting, self._is_closed = 0, True
            self._changed.notify_all()

    def _feed(self, replica: Callable[[list[Query]], Answers]) -> None:
        while batch := self._next_batch():
            try:
                predictions = replica([item.query for item in batch]).predictions
            except Exception as error:
                predictions = []
                for item in batch:
                    item.order.fail(error)
            with self._changed:
                for item, prediction in zip(batch, predictions, strict=False):
                    item.order.fill(item.place, prediction)
                self._busy -= 1
                self._changed.notify_all()

    def _next_batch(self) -> list[_Item]:
        with self._changed:
            while not self._is_closed:
                quiet = self._last_arrival + self._pace.quiet_seconds
                overdue = self._first_arrival + self._pace.longest_seconds
                left = min(quiet, overdue) - time.monotonic()
                if not self._waiting:
                    self._changed.wait()
                elif left > 0 and self._waiting < self._pace.rows:
                    self._changed.wait(left)
                elif batch := self._take():
                    self._busy += 1
                    return batch
                else:  # They were all cancelled.
                    self._changed.notify_all()
        return []

    def _take(self) -> list[_Item]:
        """Whole groups, up to an even share for each free replica."""
        share = min(self._waiting / (self._replicas - self._busy), self._pace.rows)
        batch: list[_Item] = []
        size = 0
        while self._groups and len(batch) < share and size < self._pace.characters:
            group, items = self._groups.popitem(last=False)
            # The last group may overshoot. A huge one is cut, and its rest goes to the back.
            while items and len(batch) < 2 * share and size < 2 * self._pace.characters:
                item, self._waiting = items.popleft(), self._waiting - 1
                if not item.order.done():
                    batch.append(item)
                    size += len(item.query.body)
            if items:
                self._groups[group] = items
        return batch
