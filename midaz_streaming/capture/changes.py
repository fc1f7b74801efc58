"""The change record that one ORM write leaves in its transaction's change log.

It holds only the before-image of each row. What the write left is the before-image of the next
write to that row or, after the last one, the stored row. So an instance in memory never decides.
"""

import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from midaz_streaming.capture.tables import MappedTable
from midaz_streaming.capture.write_context import WriteContext
from midaz_streaming.db.sql import BATCH_SIZE
from midaz_streaming.mapping.base import RowKey, RowSnapshot, RowState


class MarkedRow(NamedTuple):
    """The state of a row before a delete that a trigger turned into an update."""

    state: RowState


# `None` if the write inserted the row, and a whole snapshot if it removed the row.
type BeforeImage = RowState | MarkedRow | RowSnapshot | None


class RowBatches[Value]:
    """A value for each of any number of rows, in little memory: a write can reach millions."""

    __slots__ = ("_batches", "_row_count")

    def __init__(self, *batches: Mapping[RowKey, Value]) -> None:
        self._batches: list[Mapping[RowKey, Value] | bytes] = []
        self._row_count = 0
        for batch in batches:
            self.add_batch(batch)

    def __len__(self) -> int:
        return self._row_count

    def __iter__(self) -> Iterator[Mapping[RowKey, Value]]:
        for batch in self._batches:
            yield pickle.loads(zlib.decompress(batch)) if isinstance(batch, bytes) else batch

    def add_batch(self, batch: Mapping[RowKey, Value]) -> None:
        """Append `batch`, compressed unless it is among the first rows."""
        if not batch:
            return
        self._row_count += len(batch)
        if self._row_count > BATCH_SIZE:
            with suppress(Exception):  # The value of a custom field may not be picklable.
                self._batches.append(zlib.compress(pickle.dumps(batch), 1))
                return
        self._batches.append(batch)


@dataclass(slots=True, eq=False)
class ChangeRecord:
    """The rows of one mapping that one write reached."""

    table: MappedTable
    context: WriteContext
    before_images: RowBatches[Any]
    # It gets event log entries instead of events.
    is_suppressed: bool = False
    # The write was made in autocommit, so writes to its lists may follow.
    is_draft: bool = False
    # The write changed a list of each row, and not the row. The before-images are unused.
    is_list_change: bool = False


class SharedItems(NamedTuple):
    """Rows at the far end of a many-to-many list, which a write changed or linked to a parent."""

    lock_slots: set[int]
    # If they changed: returns a list change for each parent that is linked to them by now.
    find_parents: Callable[[], list[ChangeRecord]] | None = None
