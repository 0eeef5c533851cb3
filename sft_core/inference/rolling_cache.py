"""A layer of transformers' cache of keys and values, which rows can leave and join cheaply.

transformers' own layer copies all that it holds for every new token. This one writes in place. Its
rows end in the same column, and the attention mask hides what lies before a row's first token.

              start          end
    row 0   . . . A B C D E F . . .
    row 1   . . . x x x G H I . . .      a row that joined later
            . . . . . . . . . . . .      a free row

Shapes: B rows, G key heads, W columns, D the size of a head.
"""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

# When its columns run out, the layer is copied into one with this many more, or a quarter more.
_SPARE_COLUMNS = 64


class _Columns:
    """The keys, or the values."""

    def __init__(self, first_BGWD: Tensor) -> None:
        self._buffer, self._rows = first_BGWD, len(first_BGWD)
        self._start, self._end = 0, first_BGWD.shape[2]

    @property
    def held(self) -> Tensor:
        return self._buffer[: self._rows, :, self._start : self._end]

    def append(self, new_BGWD: Tensor) -> None:
        width = new_BGWD.shape[2]
        if self._end + width > self._buffer.shape[2]:
            self._move(self._rows, self._end - self._start)
        self._end += width
        self.held[:, :, -width:] = new_BGWD

    def select(self, count: int, targets: Tensor, sources: Tensor) -> None:
        """Keep `count` rows, of which only the `targets` change."""
        moved_BGWD = self.held[sources.to(self._buffer.device)]
        self._resize(count, self._end - self._start)
        self.held[targets.to(self._buffer.device)] = moved_BGWD

    def join(self, other_BGWD: Tensor) -> None:
        first, (rows, _, width, _) = self._rows, other_BGWD.shape
        self._resize(first + rows, max(width, self._end - self._start))
        self.held[first:, :, -width:] = other_BGWD

    def drop_columns(self, count: int) -> None:
        self._start += count

    def _resize(self, rows: int, width: int) -> None:
        if rows > len(self._buffer) or width > self._end:
            self._move(rows, width)
        self._rows, self._start = rows, self._end - width

    def _move(self, rows: int, width: int) -> None:
        held = self.held[:rows]
        (kept, heads, held_width, size), spare = held.shape, max(_SPARE_COLUMNS, width // 4)
        # Zeros, since a masked value is still multiplied, and a NaN there would spread.
        self._buffer = held.new_zeros(rows, heads, width + spare, size)
        self._buffer[:kept, :, width - held_width : width] = held
        self._start, self._end = 0, width


class RollingLayer(DynamicLayer):
    _both: tuple[_Columns, ...] = ()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self._both:
            for columns, new in zip(self._both, (keys, values), strict=True):
                columns.append(new)
        else:
            self.lazy_initialization(keys, values)
            self._both = _Columns(keys.clone()), _Columns(values.clone())
        self._show()
        return self.keys, self.values

    def select(self, count: int, targets: Tensor, sources: Tensor) -> None:
        for columns in self._both:
            columns.select(count, targets, sources)
        self._show()

    def join(self, other: "RollingLayer") -> None:
        for columns, theirs in zip(self._both, other._both, strict=True):
            columns.join(theirs.held)
        self._show()

    def drop_columns(self, count: int) -> None:
        for columns in self._both:
            columns.drop_columns(count)
        self._show()

    def _show(self) -> None:
        if self._both:
            self.keys, self.values = (columns.held for columns in self._both)
