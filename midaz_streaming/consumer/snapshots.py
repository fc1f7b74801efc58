"""Starts a consumer group from a file that `streaming_snapshot` wrote."""

from collections.abc import Callable, Collection, Iterator
from itertools import batched
from time import time

from confluent_kafka import Message
from django.db import connections, router
from django.db.models import QuerySet, Value
from django.db.models.functions import Greatest

from midaz_streaming.consumer.inbox import compute_uuid, parse_sequence
from midaz_streaming.consumer.registry import Handler
from midaz_streaming.consumer.schedule import Partition, Record
from midaz_streaming.consumer.start_offsets import commit_group_offsets, read_group_offsets
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.snapshot import (
    is_entity_state,
    iter_snapshot_events,
    read_snapshot_header,
)
from midaz_streaming.db.sqlite_lock import acquire_write_lock
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.kafka.offset_metadata import OffsetMetadata, is_topic_recreated
from midaz_streaming.kafka.reader import TopicReader
from midaz_streaming.models import InboxSnapshot

_READ_BATCH_SIZE = 64


class SnapshotLoadError(StreamingError):
    """A valid snapshot can't be used for this consumer group."""


class SnapshotLoader:
    """Turns a snapshot's events into records, and stores how many of them are finished.

    Attributes:
        partition: The partition of the records. Their offsets are their indexes in the file.
    """

    def __init__(self, path: str, group: str, sources: Collection[str]) -> None:
        """Validate the file, register it for `group`, and commit its offsets.

        Raises:
            InvalidSnapshotError: The file is not a complete snapshot.
            SnapshotLoadError: Loading it would miss or repeat events.
        """
        self.partition = Partition()
        self._path, self._group = path, group
        self.header = header = read_snapshot_header(path)
        if header.source not in sources:
            raise SnapshotLoadError(
                f"{path} is a snapshot of {header.source}, which is not in STREAMING_CONSUMER_APPS."
            )
        self._row_id = _compute_row_id(group, header.source)
        row = self._register_snapshot()
        self.is_complete = row.is_complete
        self.loaded_count = self._read_count = row.loaded_count
        self._max_sequence = row.max_sequence

    def iter_records(
        self, find_handlers: Callable[[Event], tuple[Handler, ...]]
    ) -> Iterator[list[Record]]:
        """Yield the records that have handlers, in batches, from the stored position on."""
        events = iter_snapshot_events(self._path, skip=self.loaded_count)
        for batch in batched(events, _READ_BATCH_SIZE, strict=False):
            records = []
            for event in batch:
                if is_entity_state(event):
                    self._max_sequence = max(self._max_sequence, parse_sequence(event) or 0)
                if handlers := find_handlers(event):
                    event.topic = self.header.topic
                    message = _build_message(event, self._read_count)
                    records.append(Record(message, self.partition, event, handlers))
                self._read_count += 1
            yield records
        if self._read_count != self.header.event_count:
            raise SnapshotLoadError(f"{self._path} changed while it was being loaded.")

    def save_progress(self, unfinished: list[Record]) -> None:
        """Store the index of the first of the `unfinished` records, from which a load resumes."""
        loaded_count = unfinished[0].offset if unfinished else self._read_count
        # Several processes may load the same file, so the stored values never decrease.
        values = {
            "loaded_count": Greatest("loaded_count", Value(loaded_count)),
            "max_sequence": Greatest("max_sequence", Value(self._max_sequence)),
        }
        is_complete = loaded_count >= self.header.event_count
        rows = get_snapshots().filter(id=self._row_id)
        with acquire_write_lock(connections[rows.db], wait=True):
            rows.update(**values)
            if is_complete:
                rows.update(is_complete=True)
        self.loaded_count, self.is_complete = loaded_count, is_complete

    def _register_snapshot(self) -> InboxSnapshot:
        header, group = self.header, self._group
        completed_rows = get_snapshots().filter(snapshot_id=header.id, is_complete=True)
        if completed_row := completed_rows.filter(id=self._row_id).first():
            return completed_row  # A restart after the load must not depend on the broker.
        with TopicReader(header.topic, consuming=True) as reader:
            low_watermarks = reader.get_start_offsets()
            topic_id = reader.get_topic_id() if low_watermarks else ""
        # Offsets are read first: another process that loads this file commits after its insert.
        committed_offsets = read_group_offsets(group, header.topic, low_watermarks)
        row = get_snapshots().filter(id=self._row_id).first()
        if row is None:
            if committed_offsets:
                raise SnapshotLoadError(
                    f"The group {group} has already read {header.topic}, and a snapshot can only "
                    "start a new group. Remove --snapshot, or set another STREAMING_CONSUMER_GROUP."
                )
            self._require_continuity(low_watermarks, topic_id)
            defaults = {
                "group": group,
                "source": header.source,
                "snapshot_id": header.id,
                "created": int(time() * 1000),
            }
            row, _ = get_snapshots().get_or_create(id=self._row_id, defaults=defaults)
        if row.snapshot_id != header.id:
            raise SnapshotLoadError(
                f"The group {group} started from another snapshot of {header.source}, with the id "
                f"{row.snapshot_id}. Give that file, or set another STREAMING_CONSUMER_GROUP."
            )
        start_offsets = {
            partition: (header.offsets.get(partition, 0), OffsetMetadata(header.topic_id))
            for partition in low_watermarks.keys() - committed_offsets.keys()
        }
        if not row.is_complete:
            commit_group_offsets(group, header.topic, start_offsets)
        return row

    def _require_continuity(self, low_watermarks: dict[int, int], topic_id: str) -> None:
        """Raise unless the topic still has every record after the snapshot's offsets."""
        header = self.header
        if is_topic_recreated(header.topic_id, topic_id) or header.offsets.keys() - low_watermarks:
            cause = "is missing on this cluster, or was created again"
        elif any(low > header.offsets.get(number, 0) for number, low in low_watermarks.items()):
            cause = "no longer has the first events that follow it"
        else:
            return
        raise SnapshotLoadError(
            f"{self._path} is out of date: {header.topic} {cause}. Write a new snapshot."
        )


def get_snapshots() -> QuerySet[InboxSnapshot]:
    """Return the rows of all groups, from the primary database."""
    return InboxSnapshot.objects.using(router.db_for_write(InboxSnapshot))


def read_snapshots(group: str) -> dict[str, InboxSnapshot]:
    """Return the snapshots that `group` has started to load, by source."""
    rows = get_snapshots().filter(group=group)
    return {row.source: row for row in rows if row.group == group}  # A collation may ignore case.


def _compute_row_id(group: str, source: str) -> str:
    return compute_uuid(f"{group}\n{source}")


def _build_message(event: Event, index: int) -> Message:
    """Return the Kafka record of `event`, which is what a dead letter copies."""
    header_pairs = [(name, value.encode()) for name, value in event.headers.items()]
    return Message(
        topic=event.topic,
        offset=index,
        key=event.tenant_id.encode(),
        value=event.body,
        headers=list(header_pairs),
    )
