"""Writes the history of the tracked tables to a file that a new consumer can start from."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import Event as Flag
from time import monotonic, sleep
from typing import IO

from django.db import reset_queries

from midaz_streaming.audit.events import EventFactory, Extensions
from midaz_streaming.audit.history import Entry
from midaz_streaming.audit.plan import Plan
from midaz_streaming.audit.report import AuditError, Finding, Report
from midaz_streaming.audit.rules import EntityRule
from midaz_streaming.audit.sources import EventSources
from midaz_streaming.audit.tables import RowIdentity, TrackedTable
from midaz_streaming.audit.workers import WorkerPool
from midaz_streaming.audit.workspace import CandidateBatch, Workspace
from midaz_streaming.capture.builder import PendingEvent
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers, snapshot
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.lifecycle import PENDING, STATUS_AFTER
from midaz_streaming.contract.serialization import generate_uuid7
from midaz_streaming.db.sql import BATCH_SIZE
from midaz_streaming.mapping.base import RowKey, RowSnapshot
from midaz_streaming.mapping.digests import get_transaction_digester
from midaz_streaming.mapping.entities import is_live
from midaz_streaming.models import ParkReason
from midaz_streaming.outbox.record import OutboxRecord

type RowHistory = tuple[RowIdentity, RowSnapshot, list[Entry]]

_TIMEOUT_SECONDS = 30


@dataclass
class EncodedBatch:
    """The lines of a batch of rows."""

    content: bytes = b""
    report: Report = field(default_factory=Report)
    # The reversals that were left out because they must follow their originals, by stage.
    deferred: dict[int, list[RowIdentity]] = field(default_factory=lambda: defaultdict(list))


class SnapshotEncoder:
    """Encodes one batch of rows at a time, in any process."""

    def __init__(
        self, sources: EventSources, header: snapshot.SnapshotHeader, *, compress: bool
    ) -> None:
        self._sources, self._header, self._compress = sources, header, compress

    def encode_rows(
        self, table: TrackedTable, keys: list[RowKey], is_first_pass: bool
    ) -> EncodedBatch:
        """Return the lines of these rows. The first pass defers reversals."""
        batch, rule = EncodedBatch(), table.queries.rule
        if isinstance(rule, EntityRule):
            events = self._build_entity_events(table, rule, keys)
        else:
            rows = table.read_rows(keys)
            if is_first_pass:
                reversals = {key: row for key, row in rows.items() if row.parent is not None}
                for key, stage in table.get_stages(reversals).items():
                    batch.deferred[stage].append(RowIdentity(key, str(key), ""))
                    del rows[key]
            events = self._build_transaction_events(table, rows, batch.report)
        batch.report.totals.update(rows=len(keys) if is_first_pass else 0, written=len(events))
        batch.content = snapshot.encode_events(events, compress=self._compress)
        return batch

    def _build_transaction_events(
        self, table: TrackedTable, rows: dict[RowKey, RowSnapshot], report: Report
    ) -> list[Event]:
        """Return each transaction's events before the offsets, and the one that it lacks."""
        factory, compare_row = EventFactory(table), table.queries.rule.compare_row
        pending, logged, unpublished = [], [], []
        for identity, row, entries in self._read_histories(table, rows):
            for entry in entries:
                if self._is_before_offsets(entry):
                    extensions = _build_sequence_header(entry.sequence)
                    pending.append(factory.prepare_logged_event(entry, identity, row, extensions))
                    logged.append((entry, entries, row))
            if entries and self._may_follow_row(entries[-1]):
                continue
            # Only a difference in status gives an event, so no digest is needed here.
            if keys := compare_row(row, entries, lambda *_: None).event_keys:
                unpublished.append((keys, (identity, row, entries)))
        pending += self._prepare_unpublished_events(table, factory, unpublished)
        records = factory.build_records(pending)
        digester = get_transaction_digester()
        undone_ids = set()
        for record, (entry, entries, row) in zip(records, logged, strict=False):
            digest = digester.digest_body(record.event.body)
            if digest == entry.digest or not (digest and entry.digest):
                continue
            if digester.has_changed(entry.digest, digest) and self._is_selected(table, record):
                report.add_finding(Finding.ALTERED, "transaction", record.event.subject)
                if _is_undone(entry, entries, row):
                    undone_ids.add(record.event.id)
        events = self._select_events(table, records)
        return [event for event in events if event.id not in undone_ids]

    def _build_entity_events(
        self, table: TrackedTable, rule: EntityRule, keys: list[RowKey]
    ) -> list[Event]:
        """Return each entity's current state, and the events of the conditions that it meets."""
        factory = EventFactory(table)
        pending, unpublished, state_headers = [], [], {}
        for history in self._read_stable_histories(table, keys):
            identity, row, entries = history
            logged_entries, new_keys = self._select_entity_entries(table, rule, row, entries)
            for entry in logged_entries:
                extensions = _build_sequence_header(entry.sequence)
                pending.append(factory.prepare_logged_event(entry, identity, row, extensions))
            if new_keys:
                unpublished.append((new_keys, history))
            state_headers[identity.key] = (
                (snapshot.ENTITY_STATE, "true"),
                *_build_sequence_header(_get_state_sequence(entries)),
            )
        pending += self._prepare_unpublished_events(table, factory, unpublished)
        state_keys = (rule.created_key, rule.updated_key)
        pending.sort(key=lambda event: event.key not in state_keys)
        for event in pending:
            if event.key in state_keys:
                event.context = event.context._replace(extensions=state_headers[event.row_key])
        return self._select_events(table, factory.build_records(pending))

    def _select_entity_entries(
        self, table: TrackedTable, rule: EntityRule, row: RowSnapshot, entries: list[Entry]
    ) -> tuple[list[Entry], list[str]]:
        """Return the entries to write, and the keys of the events that have no entry."""
        if not is_live(row.state) or rule.is_kept_after_deletion(entries):
            return [], []
        keys = table.mapping.infer_event_keys(row)
        if rule.created_key not in rule.event_keys and rule.updated_key in rule.event_keys:
            keys.append(rule.updated_key)
        latest_entries: dict[str, Entry] = {}
        for entry in entries:
            if entry.is_published and rule.is_own_version(entry):
                if entry.key == rule.deleted_key:
                    latest_entries.pop(rule.created_key, None)
                latest_entries[entry.key] = entry
        creation = latest_entries.get(rule.created_key)
        if creation and not self._is_before_offsets(creation):
            return [], []  # The consumer reads the row's whole history from the topic.
        logged_entries = [
            latest_entries[key]
            for key in keys
            if key in latest_entries and self._is_before_offsets(latest_entries[key])
        ]
        is_published = any(entry.is_published for entry in entries)
        withheld_keys = {entry.key for entry in entries if not entry.is_published}
        if is_published:
            withheld_keys.discard(rule.created_key)
        skipped_keys = {*latest_entries, *withheld_keys, rule.updated_key}
        return logged_entries, [key for key in keys if key not in skipped_keys]

    def _prepare_unpublished_events(
        self,
        table: TrackedTable,
        factory: EventFactory,
        unpublished: Sequence[tuple[Sequence[str], RowHistory]],
    ) -> list[PendingEvent]:
        """Return events without an entry, under the ids that a backfill would give them."""
        identities = [identity for _, (identity, _, _) in unpublished]
        excluded_keys = table.find_excluded_keys(identities)
        times = table.read_times([identity.key for identity in identities])
        return [
            factory.prepare_new_event(key, identity, row, entries, times[identity.key].created)
            for keys, (identity, row, entries) in unpublished
            if identity.key not in excluded_keys
            for key in keys
        ]

    def _read_histories(
        self, table: TrackedTable, rows: dict[RowKey, RowSnapshot]
    ) -> list[RowHistory]:
        identities = table.identify_rows(rows)
        for key in rows.keys() - {identity.key for identity in identities}:
            raise AuditError(f"The {table.mapping.resource} with the key {key} can't be read.")
        histories = self._sources.read_entries(table, identities, import_topic=True)
        return [
            (identity, rows[identity.key], entries)
            for identity, entries in zip(identities, histories, strict=True)
        ]

    def _read_stable_histories(self, table: TrackedTable, keys: list[RowKey]) -> list[RowHistory]:
        """Read rows until each is the same after its entries were read, so that both match."""
        stable, deadline = [], monotonic() + _TIMEOUT_SECONDS
        rows = table.read_rows(keys)
        while rows:
            if monotonic() > deadline:
                raise AuditError(
                    f"The {table.mapping.resource} with the key {next(iter(rows))} kept changing "
                    f"for {_TIMEOUT_SECONDS} seconds. Run this again."
                )
            histories = self._read_histories(table, rows)
            rows = table.read_rows(list(rows))
            for identity, row, entries in histories:
                current = rows.get(identity.key)
                if (
                    current
                    and current.state == row.state
                    and repr(current.lists) == repr(row.lists)
                ):
                    stable.append((identity, rows.pop(identity.key), entries))
        return stable

    def _is_before_offsets(self, entry: Entry) -> bool:
        """Return whether the event was published, and a consumer at the offsets won't read it."""
        if entry.outbox_status is not None or not entry.is_published:
            return False
        if entry.logged_at < self._sources.start_time or entry.partition is None:
            return True
        return (entry.offset or 0) < self._header.offsets.get(entry.partition, 0)

    def _may_follow_row(self, entry: Entry) -> bool:
        """Return whether the entry's change may have been committed after its row was read."""
        is_old = entry.outbox_status is None and entry.logged_at < self._sources.start_time
        return not (is_old or self._is_before_offsets(entry))

    def _is_selected(self, table: TrackedTable, record: OutboxRecord) -> bool:
        """Apply `--tenant`. With a schema per tenant, it has selected the tables instead."""
        tenants = self._header.tenants
        return not tenants or table.reader.per_schema or record.event.tenant_id in tenants

    def _select_events(self, table: TrackedTable, records: list[OutboxRecord]) -> list[Event]:
        events = []
        for record in records:
            event = record.event
            if record.reason == ParkReason.TENANT:
                raise AuditError(
                    f"The {table.mapping.resource} {event.subject} has no event, and its tenant is "
                    "unknown. Run streaming_backfill with --tenant first."
                )
            if not self._is_selected(table, record):
                continue
            if record.reason:
                raise AuditError(f"{event.key} of {event.subject} can't be built: {record.error}")
            events.append(event)
        return events


def _get_state_sequence(entries: list[Entry]) -> int:
    """Return the sequence up to which a consumer of the row's state must skip its events."""
    published = [entry for entry in entries if entry.is_published]
    if published and (published[-1].is_draft or published[-1].is_parked):
        published.pop()  # Its payload is not final, so it may come to be newer than the state.
    return max((entry.sequence for entry in published), default=0)


def _is_undone(entry: Entry, entries: list[Entry], row: RowSnapshot) -> bool:
    """Return whether the row's amounts belong to a later event than `entry`, as after a restore.

    With those amounts, `entry` would make a consumer book them twice, or before their approval.
    """
    later_entries = [later for later in entries[entries.index(entry) + 1 :] if later.is_published]
    if later_entries:
        return STATUS_AFTER[later_entries[0].key] == STATUS_AFTER[entry.key]
    return row.state is not None and row.state.code == PENDING


class SnapshotWriter:
    """Writes a snapshot of the tables of `plan`.

    Args:
        plan: The tables to write.
        report: Receives the counts, and the transactions that differ from their events.
        stop: Ends the run with an `AuditError` once it is set.
        show_progress: Called after each batch.
    """

    def __init__(
        self, plan: Plan, report: Report, stop: Flag, show_progress: Callable[[], None]
    ) -> None:
        self._plan, self._report = plan, report
        self._stop, self._show_progress = stop, show_progress

    def write_file(self, path: Path, worker_count: int) -> None:
        """Write the snapshot, and replace `path` with it once it is complete."""
        if self._plan.unreachable_aliases:
            raise AuditError(
                f"The database {self._plan.unreachable_aliases[0]!r} did not answer, so the "
                "snapshot would lack its rows."
            )
        compress = snapshot.is_compressed(path)
        with ExitStack() as stack:
            file = stack.enter_context(_open_replacement(path))
            sources = stack.enter_context(EventSources(self._plan, has_topic=True))
            header = self._record_offsets(sources)
            started = snapshot.build_started_event(header, datetime.now(UTC))
            file.write(snapshot.encode_events([started], compress=compress))
            published = {(key, tenant) for key, tenant, _ in sources.history.list_tenants(None)}
            tables = self._plan.list_tables(published, self._report)
            encoder = SnapshotEncoder(sources, header, compress=compress)
            pool = stack.enter_context(WorkerPool(encoder, worker_count))
            workspace = stack.enter_context(closing(Workspace()))
            for index, table in enumerate(tables):
                batches = ((table, keys, True) for keys in table.iter_keys())
                for batch in pool.map_batches("encode_rows", batches):
                    self._write_batch(file, batch)
                    for stage, identities in batch.deferred.items():
                        workspace.add_candidates(CandidateBatch(stage, 0, index, identities))
            for batch in pool.map_batches("encode_rows", _iter_reversals(workspace, tables)):
                self._write_batch(file, batch)
            header = header._replace(event_count=self._report.totals["written"])
            completed = snapshot.build_completed_event(header, datetime.now(UTC))
            file.write(snapshot.encode_events([completed], compress=compress))

    def _record_offsets(self, sources: EventSources) -> snapshot.SnapshotHeader:
        """Read the end offsets, and wait until the log has every event before them."""
        reader, selection = sources.reader, self._plan.selection
        offsets = reader.get_end_offsets()
        in_flight_ids = sources.history.list_deliverable_ids()
        deadline = monotonic() + _TIMEOUT_SECONDS
        while in_flight_ids:
            if monotonic() > deadline:
                raise AuditError(
                    f"{len(in_flight_ids):,} events have waited in the outbox for "
                    f"{_TIMEOUT_SECONDS} seconds, and may or may not be on the topic. Run "
                    "streaming_relay --once, and then this again."
                )
            sleep(0.1)
            self._finish_batch()
            remaining_ids = in_flight_ids & sources.history.list_deliverable_ids()
            if remaining_ids != in_flight_ids:
                in_flight_ids, deadline = remaining_ids, monotonic() + _TIMEOUT_SECONDS
        sources.complete_log(self._finish_batch)
        return snapshot.SnapshotHeader(
            id=generate_uuid7(datetime.now(UTC)),
            source=conf.source,
            topic=reader.topic,
            topic_id=reader.get_topic_id() if offsets else "",
            offsets=offsets,
            resources=[selection.resource] if selection.resource else [],
            tenants=list(selection.tenants),
        )

    def _write_batch(self, file: IO[bytes], batch: EncodedBatch) -> None:
        file.write(batch.content)
        self._report.merge(batch.report)
        self._finish_batch()

    def _finish_batch(self) -> None:
        reset_queries()
        self._show_progress()
        if self._stop.is_set():
            raise AuditError("Stopped before the end, so no file was written.")


def _iter_reversals(
    workspace: Workspace, tables: list[TrackedTable]
) -> Iterator[tuple[TrackedTable, list[RowKey], bool]]:
    while turn := workspace.get_next_turn():
        if batch := workspace.pop_candidates(*turn, BATCH_SIZE):
            yield tables[batch.table_index], [identity.key for identity in batch.rows], False


def _build_sequence_header(sequence: int) -> Extensions:
    return ((headers.SEQUENCE, headers.format_sequence(sequence)),) if sequence else ()


@contextmanager
def _open_replacement(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that only its owner can read, and rename it to `path` on success."""
    if path.exists() and not path.is_file():
        raise AuditError(f"{path} is not a regular file.")
    try:
        with NamedTemporaryFile(
            dir=path.parent, prefix=f".{path.name}.", delete_on_close=False
        ) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()
            Path(file.name).replace(path)
    except OSError as error:
        raise AuditError(f"{path} can't be written: {error.strerror}.") from None
