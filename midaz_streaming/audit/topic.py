"""Compares the topic with the event log, position by position."""

from array import array
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from itertools import compress, count
from time import monotonic, sleep
from typing import Any
from zlib import crc32

from confluent_kafka import Message

from midaz_streaming.audit.history import Entry, EntryPosition
from midaz_streaming.audit.importer import decode_message, get_entry_id
from midaz_streaming.audit.report import Report
from midaz_streaming.audit.sources import EventSources
from midaz_streaming.audit.workspace import EventFlag, Workspace
from midaz_streaming.contract import headers
from midaz_streaming.contract.event import Event
from midaz_streaming.mapping.digests import compute_digest, get_digester

# A record's timestamp and an entry's time come from two clocks.
_WINDOW_MARGIN = timedelta(minutes=1)
# Reading this many records is faster than starting a new fetch after them.
_MAX_SKIPPED_RECORDS = 20_000
_DELIVERY_TIMEOUT_SECONDS = 2


class TopicComparison:
    """Finds the entries that the topic lacks, and the records that the log lacks.

    It keeps a checksum of the event id for each offset, which takes 4 bytes a record. A checksum
    becomes 0 once an entry has matched it.
    """

    def __init__(self, sources: EventSources, workspace: Workspace, report: Report) -> None:
        self._sources, self._reader, self._history = sources, sources.reader, sources.history
        self._workspace, self._report = workspace, report
        self._first_offsets: dict[int, int] = {}
        self._retained_offsets: dict[int, int] = {}
        self._checksums: dict[int, array[int]] = {}
        self._expected_period = range(0)

    def read_topic(self, since: datetime | None, on_batch: Callable[[], object]) -> None:
        """Read the topic, or its records from `since`, up to the current end offsets."""
        reader, now = self._reader, self._sources.start_time
        end_offsets = reader.get_end_offsets()
        if since is None:
            starts = reader.get_start_offsets()
        else:
            starts = reader.get_offsets_for_time(since - _WINDOW_MARGIN)
        for partition, end in end_offsets.items():
            self._first_offsets[partition] = start = min(starts.get(partition, 0), end)
            self._checksums[partition] = array("I", [0]) * (end - start)
        for messages in reader.read_range(self._first_offsets, end_offsets):
            self._add_checksums(messages)
            self._report.totals["records"] += len(messages)
            on_batch()
        # Retention may have deleted more records in the meantime.
        self._retained_offsets = {
            partition: max(offset, self._first_offsets.get(partition, 0))
            for partition, offset in reader.get_start_offsets().items()
        }
        # Offsets can't show what a recreated topic's predecessor had already expired.
        retention_ms = reader.get_retention_ms() if end_offsets else None
        if retention_ms is None or retention_ms < 0:
            retention_ms = now
        self._expected_period = range(now - retention_ms, now)

    def match_positions(self, positions: list[EntryPosition]) -> None:
        """Match entries with their records, and flag those that should have one and don't."""
        lost_ids = []
        for event_id, partition, offset, logged_at in positions:
            if partition is None or offset is None:
                continue
            checksums = self._checksums.get(partition, ())
            index = offset - self._first_offsets.get(partition, 0)
            if 0 <= index < len(checksums) and checksums[index] == crc32(event_id.encode()) | 1:
                checksums[index] = 0  # type: ignore[index]
            elif (
                offset >= self._retained_offsets.get(partition, 0)
                and logged_at in self._expected_period
            ):
                lost_ids.append(event_id)
        self._workspace.set_flags(lost_ids, EventFlag.LOST)

    def resolve_unmatched_records(self, on_batch: Callable[[], object]) -> None:
        """Import each record without an entry, and compare each duplicate with its entry."""
        deadline = monotonic() + _DELIVERY_TIMEOUT_SECONDS
        for messages in self._iter_unmatched_records():
            events = [event for message in messages if (event := decode_message(message))]
            self._report.totals["foreign_records"] += len(messages) - len(events)
            event_ids = set(map(get_entry_id, events))
            # The sender of an event writes its entry shortly after the acknowledgement.
            while monotonic() < deadline and event_ids & self._history.list_deliverable_ids():
                sleep(0.02)
            entries = {entry.event_id: entry for entry in self._history.find_entries(event_ids)}
            if event_ids - entries.keys():
                self._sources.importer.import_messages(messages)
                self._workspace.add_published_ids(event_ids - entries.keys())
                self._report.totals["events"] += len(event_ids - entries.keys())
                entries = {entry.event_id: entry for entry in self._history.find_entries(event_ids)}
            self._workspace.clear_lost_flags(event_ids)
            for event in events:
                if entry := entries.get(get_entry_id(event)):
                    self._compare_payloads(event, entry)
            on_batch()

    def _add_checksums(self, messages: list[Any]) -> None:
        checksums, first_offsets = self._checksums, self._first_offsets
        for message in messages:
            for name, value in message.headers() or ():
                if name == headers.ID and value:
                    partition = message.partition()
                    index = message.offset() - first_offsets[partition]
                    checksums[partition][index] = crc32(value) | 1
                    break
            else:
                self._report.totals["foreign_records"] += 1

    def _iter_unmatched_records(self) -> Iterator[list[Message]]:
        for partition, checksums in self._checksums.items():
            first_offset = self._first_offsets[partition]
            for start, end in _find_nonzero_ranges(checksums):
                batches = self._reader.read_range(
                    {partition: first_offset + start}, {partition: first_offset + end}
                )
                for messages in batches:
                    yield [
                        message
                        for message in messages
                        if checksums[(message.offset() or 0) - first_offset]
                    ]

    def _compare_payloads(self, event: Event, entry: Entry) -> None:
        if (event.partition, event.offset) == (entry.partition, entry.offset):
            return
        digester, digest = get_digester(event.key, event.schema_version), compute_digest(event)
        if not (digester and digest and entry.digest and event.key == entry.key):
            return
        if digester.has_changed(entry.digest, digest):
            self._workspace.set_flags([entry.event_id], EventFlag.CONFLICTING)
            self._report.totals["conflicts"] += 1
            if self._report.totals["conflicts"] <= self._report.max_ids:
                self._report.add_note(
                    f"The event {event.id} ({event.key} of {entry.row_id}) was published with two "
                    f"different payloads: at partition {event.partition} offset {event.offset}, "
                    f"and at partition {entry.partition} offset {entry.offset}."
                )


def _find_nonzero_ranges(values: array[int]) -> Iterator[tuple[int, int]]:
    """Yield index ranges that cover the nonzero values, joining those that are close."""
    start = end = None
    for index in compress(count(), values):
        if start is None or end is None:
            start = index
        elif index - end > _MAX_SKIPPED_RECORDS:
            yield start, end
            start = index
        end = index + 1
    if start is not None and end is not None:
        yield start, end
