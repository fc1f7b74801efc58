"""Compares batches of rows with their entries, and repairs the differences.

The scan reads rows and log entries once, without locks, and returns the rows that seem to differ.
The verification then makes sure of each. An event is committed with its row, so if a row has the
same events before and after it is read, they are exactly the events of what was read. A repair
locks the row instead, which also keeps its event ahead of the row's later events.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from time import monotonic, sleep

from midaz_streaming.audit.events import REPAIRED, EventFactory
from midaz_streaming.audit.history import EPOCH, Entry
from midaz_streaming.audit.report import AuditError, AuditOptions, Finding, Report
from midaz_streaming.audit.rules import AGREES, UNKNOWN, Comparison, DigestFunction, EntityRule
from midaz_streaming.audit.sources import EventSources
from midaz_streaming.audit.tables import RowIdentity, RowTimes, TrackedTable
from midaz_streaming.audit.workspace import EventFlag
from midaz_streaming.capture.builder import PendingEvent
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.db.queues import reset_planner
from midaz_streaming.mapping.base import RowKey, RowSnapshot
from midaz_streaming.mapping.declarations import TRANSACTION
from midaz_streaming.models import EntryKind
from midaz_streaming.outbox import lease, process
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.relay import Relay
from midaz_streaming.outbox.reports import report_parked
from midaz_streaming.outbox.repository import OutboxRepository

DELIVERY_ERROR = (
    "The broker did not take all the events. They stay in the outbox, and a second run publishes "
    "none twice. See streaming_status."
)
MARKER_NAMES: frozendict[int, str] = frozendict(
    {
        EntryKind.SUPPRESSED: "suppressed",
        EntryKind.DISCARDED: "discarded",
        EntryKind.CANCELED: "created_canceled",
    }
)
# A row's creation time comes from another clock than a record's timestamp, and may be ahead.
_CLOCK_MARGIN_MS = 3_600_000
_MAX_UNACKNOWLEDGED_EVENTS = 2000
_DELIVERY_TIMEOUT_SECONDS = 25
_NO_TIMES = RowTimes()


@dataclass
class ScanResult:
    """What the scan of one batch found."""

    report: Report
    # By stage, as `TrackedTable.get_stages` gives it.
    candidates: dict[int, list[RowIdentity]] = field(default_factory=lambda: defaultdict(list))
    # The rows that a repair would publish as deleted. They are not in `candidates`.
    deletions: list[RowIdentity] = field(default_factory=list)
    claimed_ids: list[str] = field(default_factory=list)
    # The tenants of the imported entries that belong to rows of this project.
    imported_tenants: set[str] = field(default_factory=set)
    # By tenant, the earliest creation time of a Missing transaction, or `EPOCH` if it is unknown.
    missing_since: dict[str, datetime] = field(default_factory=dict)


@dataclass
class VerificationInput:
    """The candidates of one table, with what the run has found out about them."""

    table: TrackedTable
    identities: list[RowIdentity]
    flags: dict[str, EventFlag]
    # By row id, for the rows that were published under their primary key and now have another id.
    former_tenants: dict[str, str]
    # The rows that the run has given up on. Their reversals must not be published before them.
    busy_ids: set[str]
    # Whether a Missing transaction may have been published under an earlier mapping of its id.
    has_orphaned_transactions: bool


@dataclass
class _RowResult:
    identity: RowIdentity
    row: RowSnapshot | None
    entries: list[Entry]
    comparison: Comparison = AGREES
    times: RowTimes = _NO_TIMES


class Reconciler:
    """Processes one batch at a time, in any process."""

    def __init__(self, options: AuditOptions, sources: EventSources) -> None:
        self._options, self._sources = options, sources

    def scan_rows(self, table: TrackedTable, keys: list[RowKey]) -> ScanResult:
        """Compare rows with the log, and return the candidates for verification."""
        report = Report(self._options.max_ids)
        result = ScanResult(report)
        is_transaction = table.mapping.resource == TRANSACTION
        rows = table.read_transaction_summaries(keys) if is_transaction else table.read_rows(keys)
        identities = table.identify_rows(rows)
        report.totals["rows"] += len(rows)
        for key in rows.keys() - {identity.key for identity in identities}:
            report.add_finding(Finding.UNKNOWN, table.mapping.resource, str(key))
            report.add_note("A row whose id, tenant or state can't be read is unknown.")
        histories = self._sources.read_logged_entries(table, identities)
        get_digest: DigestFunction = EventFactory(table).digest_row
        if is_transaction:
            digests = table.digest_transaction_summaries(
                [
                    rows[row.key]
                    for row, entries in zip(identities, histories, strict=True)
                    if entries
                ]
            )
            get_digest = lambda row, _: digests.get(row.row[0])  # noqa: E731
        excluded_keys = table.find_excluded_keys(identities)
        compare_row = table.queries.rule.compare_row
        differences, adopted = [], []
        for identity, entries in zip(identities, histories, strict=True):
            imported = []
            for entry in entries:
                result.claimed_ids.append(entry.event_id)
                if entry.kind == EntryKind.IMPORTED and not table.is_entry_ambiguous(entry):
                    result.imported_tenants.add(entry.tenant)
                    imported.append(entry)
            if identity.key in excluded_keys:
                continue
            if self._options.include_suppressed:
                entries = _drop_suppressed(entries)
            row = rows[identity.key]
            comparison = compare_row(row, entries, get_digest)
            if entries and entries[-1].kind in MARKER_NAMES:
                report.totals[MARKER_NAMES[entries[-1].kind]] += 1
            if comparison is not AGREES:
                report.totals["outdated"] += comparison.is_outdated
                differences.append(_RowResult(identity, row, entries, comparison))
            if imported and not (is_transaction or comparison.finding):
                adopted += imported
        self._sources.history.adopt_entries(adopted)
        self._read_times(table, differences, is_required=is_transaction and self._options.repair)
        for difference in differences:
            difference.comparison = self._assess_difference(table, difference, get_digest, report)
        self._collect_candidates(table, differences, result)
        return result

    def scan_gone_rows(self, table: TrackedTable, identities: list[RowIdentity]) -> ScanResult:
        """Return the candidates among rows that have entries but are not in their table."""
        result = ScanResult(Report(self._options.max_ids))
        histories = self._sources.read_logged_entries(table, identities)
        for identity, entries in zip(identities, histories, strict=True):
            if self._options.include_suppressed:
                entries = _drop_suppressed(entries)
            comparison = table.queries.rule.compare_row(None, entries, lambda *_: None)
            if comparison.event_keys and _has_own_event(entries):
                result.deletions.append(identity)
            elif comparison.finding:
                result.candidates[0].append(identity)
        return result

    def verify_rows(self, batch: VerificationInput) -> tuple[Report, list[RowIdentity]]:
        """Report, and if asked repair, the differences. Return also the rows to verify again."""
        table, repair = batch.table, self._options.repair
        report, factory = Report(self._options.max_ids), EventFactory(table)
        gone = [identity for identity in batch.identities if identity.key is None]
        # A lock makes a second read of the entries unnecessary, unless some may be unwritten.
        is_lock_enough = repair and not self._sources.may_lack_entries
        earlier_ids = self._read_event_ids(table, gone if is_lock_enough else batch.identities)
        records: list[OutboxRecord] = []
        with ExitStack() as stack:
            if repair:
                stack.enter_context(self._open_repair(table, records, has_gone_rows=bool(gone)))
            results, retries = self._read_stable_rows(batch, gone, earlier_ids, report)
            self._read_times(table, results, is_required=repair)
            events = []
            for result in results:
                events += self._resolve_row(batch, result, factory, report)
            records += factory.build_records(events)
        for record in records:
            report.totals["parked" if record.reason else "published"] += 1
            if record.reason:
                report_parked(record.event, record.reason)
        return report, retries

    def _read_event_ids(
        self, table: TrackedTable, identities: list[RowIdentity]
    ) -> dict[tuple[str, str], set[str]]:
        histories = self._sources.read_entries(table, identities, import_topic=True)
        return {
            table.get_name(identity): {entry.event_id for entry in entries}
            for identity, entries in zip(identities, histories, strict=True)
        }

    def _read_stable_rows(
        self,
        batch: VerificationInput,
        gone: list[RowIdentity],
        earlier_ids: dict[tuple[str, str], set[str]],
        report: Report,
    ) -> tuple[list[_RowResult], list[RowIdentity]]:
        """Return the rows whose entries are certain to match them, and those that are busy."""
        table, options = batch.table, self._options
        versions = {row.key: row.version for row in batch.identities if row.key is not None}
        locked_keys = table.lock_rows(versions.keys()) if options.repair else versions.keys()
        rows = table.read_rows(versions.keys())
        identities = table.identify_rows(rows)
        excluded_keys = table.find_excluded_keys(identities)
        identities = [identity for identity in identities if identity.key not in excluded_keys]
        identities += _select_gone_rows(table, gone)
        histories = self._sources.read_entries(table, identities)
        results, retries = [], []
        for identity, entries in zip(identities, histories, strict=True):
            row, event_ids = rows.get(identity.key), {entry.event_id for entry in entries}
            has_new_event = earlier_ids.get(table.get_name(identity), event_ids) != event_ids
            is_busy = row is not None and (
                identity.key not in locked_keys
                or identity.version != versions[identity.key]
                or (row.parent is not None and str(row.parent) in batch.busy_ids)
            )
            if any(entry.is_parked for entry in entries):
                report.totals["parked_rows"] += 1
            elif is_busy or has_new_event or any(entry.is_draft for entry in entries):
                retries.append(identity)
            else:
                if options.include_suppressed and entries and not table.is_per_tenant:
                    identity.tenant = entries[-1].tenant or identity.tenant
                results.append(_RowResult(identity, row, self._select_entries(table, entries)))
        return results, retries

    def _resolve_row(
        self, batch: VerificationInput, result: _RowResult, factory: EventFactory, report: Report
    ) -> list[PendingEvent]:
        """Add a verified row's findings to `report`, and return the events that repair them."""
        table, identity, row, entries = batch.table, result.identity, result.row, result.entries
        rule, resource = table.queries.rule, table.mapping.resource
        tenant = entries[-1].tenant if entries else identity.tenant
        get_digest = partial(factory.digest_hooked_row, tenant)
        comparison = result.comparison = rule.compare_row(row, entries, get_digest)
        former_tenant = batch.former_tenants.get(identity.row_id)
        if former_tenant is None or comparison.finding != Finding.MISSING:
            comparison = self._assess_difference(table, result, get_digest, report)
        elif resource == TRANSACTION:
            comparison = Comparison(Finding.ALTERED)
            report.add_note(
                "A transaction that was published under its primary key and now has another id is "
                "altered, because a repair would publish it a second time."
            )
        else:
            identity = RowIdentity(identity.key, identity.row_id, identity.tenant or former_tenant)
        findings = {comparison.finding}
        flags = {
            entry.event_id: batch.flags[entry.event_id]
            for entry in entries
            if entry.event_id in batch.flags and entry.outbox_status is None
        }
        resent = []
        if flags:
            current = rule.select_current_entries(row, entries, get_digest)
            resent = [entry for entry in current if flags.get(entry.event_id) is EventFlag.LOST]
            if resent:
                findings.add(Finding.LOST)
            # Only an entity's lost event can be superseded.
            is_unrecoverable = resource == TRANSACTION and row and len(resent) < len(flags)
            if is_unrecoverable or EventFlag.CONFLICTING in flags.values():
                findings.add(Finding.ALTERED)
        for finding in filter(None, findings):
            report.add_finding(finding, resource, *table.get_name(identity))
        if Finding.ALTERED in findings or (
            comparison.finding not in (None, Finding.UNKNOWN) and not comparison.event_keys
        ):
            report.totals["unrepairable"] += 1
        is_missing_transaction = resource == TRANSACTION and comparison.finding == Finding.MISSING
        if is_missing_transaction and batch.has_orphaned_transactions:
            report.totals["withheld_transactions"] += 1
            return []
        report.repairs.update([*(entry.key for entry in resent), *comparison.event_keys])
        if not self._options.repair:
            return []
        events = [
            factory.prepare_logged_event(
                entry,
                identity,
                row,
                (*REPAIRED, (headers.SEQUENCE, headers.format_sequence(entry.sequence))),
            )
            for entry in resent
        ]
        for key in comparison.event_keys:
            events.append(
                factory.prepare_new_event(key, identity, row, entries, result.times.created)
            )
        return events

    def _assess_difference(
        self, table: TrackedTable, result: _RowResult, get_digest: DigestFunction, report: Report
    ) -> Comparison:
        """Return as much of a comparison as the options select and the log can prove."""
        options, comparison, entries = self._options, result.comparison, result.entries
        rule, created = table.queries.rule, result.times.created
        if options.before and not (created and created < options.before):
            return AGREES
        if comparison.finding is None:
            if options.refresh and comparison.is_outdated and isinstance(rule, EntityRule):
                return Comparison(None, rule.get_refresh_keys())
            return comparison
        if result.row is None:
            if self._sources.has_unreachable_database:
                return UNKNOWN
            if comparison.event_keys and not (options.confirm_deletions or _has_own_event(entries)):
                report.add_note(
                    "A repair deletes no row whose events only the topic has, because another "
                    "database may have published them. If none did, give --confirm-deletions."
                )
                return Comparison(Finding.ORPHAN)
            return comparison
        if entries and all(map(table.is_entry_ambiguous, entries)):
            report.add_note(
                "A row is unknown if the events with its id may be those of another database or "
                "tenant. Map tenantId to tell them apart."
            )
            return UNKNOWN
        checkpoint = self._sources.checkpoint
        if checkpoint.complete_since is None:
            return comparison
        if checkpoint.has_gap and comparison.event_keys and entries:
            last = entries[-1]
            if last.is_imported and last.logged_at < checkpoint.complete_since:
                return UNKNOWN  # A later event may have been on a partition that has lost more.
        if self._has_complete_history(table, result.times, report):
            return comparison
        return rule.compare_row(result.row, entries, get_digest, is_complete=False)

    def _has_complete_history(self, table: TrackedTable, times: RowTimes, report: Report) -> bool:
        """Return whether a log that started late still has all the events of a row."""
        options, checkpoint = self._options, self._sources.checkpoint
        if options.is_backfill and not checkpoint.has_gap:
            return True
        if options.before and (
            options.include_updated or not times.updated or times.updated < options.before
        ):
            return True
        if times.created is None:
            mapping = table.mapping
            report.add_note(
                f"The event log started late, and the age of some {mapping.model._meta.label} "
                "rows is unknown, so none of those can be found missing. Map createdAt in "
                f"{mapping.tracked.describe_option('fields')}."
            )
            return False
        margin = _CLOCK_MARGIN_MS if checkpoint.has_gap else 0
        return times.created.timestamp() * 1000 > (checkpoint.complete_since or 0) + margin

    def _read_times(
        self, table: TrackedTable, results: Sequence[_RowResult], *, is_required: bool
    ) -> None:
        has_late_log = self._sources.checkpoint.complete_since is not None
        if is_required or has_late_log or self._options.before:
            times = table.read_times([result.identity.key for result in results if result.row])
            for result in results:
                result.times = times.get(result.identity.key, _NO_TIMES)

    def _select_entries(self, table: TrackedTable, entries: list[Entry]) -> list[Entry]:
        """Leave out what this run has published for the other major versions of the resource."""
        rule = table.queries.rule
        if self._options.include_suppressed:
            entries = _drop_suppressed(entries)
        if not isinstance(rule, EntityRule):
            return entries
        return [
            entry
            for entry in entries
            if rule.is_own_version(entry)
            or not (entry.outbox_status or entry.logged_at >= self._sources.start_time)
        ]

    def _collect_candidates(
        self, table: TrackedTable, differences: list[_RowResult], result: ScanResult
    ) -> None:
        rule = table.queries.rule
        stages = table.get_stages({item.identity.key: item.row for item in differences if item.row})
        for item in differences:
            identity, comparison = item.identity, item.comparison
            if comparison.finding == Finding.UNKNOWN:
                resource = table.mapping.resource
                result.report.add_finding(Finding.UNKNOWN, resource, *table.get_name(identity))
            elif isinstance(rule, EntityRule) and rule.deleted_key in comparison.event_keys:
                result.deletions.append(identity)
            elif comparison.finding or comparison.event_keys:
                result.candidates[stages[identity.key]].append(identity)
            if comparison.finding == Finding.MISSING and not isinstance(rule, EntityRule):
                created, tenant = item.times.created or EPOCH, identity.tenant
                result.missing_since[tenant] = min(
                    created, result.missing_since.get(tenant, created)
                )

    @contextmanager
    def _open_repair(
        self, table: TrackedTable, records: list[OutboxRecord], *, has_gone_rows: bool
    ) -> Iterator[None]:
        """Open a transaction, and at its end store and send what has been added to `records`."""
        alias = table.queries.alias
        relay = process.get_relay(alias, stores=True)
        _wait_for_acknowledgements(relay)
        repository = OutboxRepository(alias, relay.topic)
        with repository.open_transaction(wait=True, set_isolation=True):
            reset_planner(table.connection)
            if has_gone_rows:  # No row lock keeps two repairs of these apart.
                lease.acquire_transaction_lock(table.connection, f"repair:{conf.source}")
            yield
            repository.add_records(records, reserve=True)
        self._sources.history.register_records(alias, records)
        relay.send([record for record in records if not record.reason])


def _wait_for_acknowledgements(relay: Relay) -> None:
    deadline = monotonic() + _DELIVERY_TIMEOUT_SECONDS
    while len(relay.sender.in_flight) > _MAX_UNACKNOWLEDGED_EVENTS:
        if monotonic() > deadline:
            raise AuditError(DELIVERY_ERROR)
        sleep(0.005)


def _select_gone_rows(table: TrackedTable, identities: list[RowIdentity]) -> list[RowIdentity]:
    """Return those of `identities` that the table still does not have."""
    if not identities:
        return []
    rows = table.find_rows([identity.row_id for identity in identities])
    names = {table.get_name(row) for row in rows}
    return [identity for identity in identities if table.get_name(identity) not in names]


def _has_own_event(entries: Collection[Entry]) -> bool:
    return any(entry.kind == EntryKind.DELIVERED for entry in entries)


def _drop_suppressed(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.kind != EntryKind.SUPPRESSED]
