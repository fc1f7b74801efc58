"""Runs an audit or a backfill from start to end."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from itertools import tee
from threading import Event as Flag
from time import sleep

from django.core.exceptions import ImproperlyConfigured
from django.db import reset_queries

from midaz_streaming.audit.history import Entry
from midaz_streaming.audit.orphans import find_orphaned_transaction
from midaz_streaming.audit.plan import Plan
from midaz_streaming.audit.reconciler import (
    DELIVERY_ERROR,
    Reconciler,
    ScanResult,
    VerificationInput,
)
from midaz_streaming.audit.report import AuditError, AuditOptions, Finding, Report
from midaz_streaming.audit.sources import EventSources
from midaz_streaming.audit.tables import RowIdentity, TrackedTable
from midaz_streaming.audit.topic import TopicComparison
from midaz_streaming.audit.workers import WorkerPool
from midaz_streaming.audit.workspace import CandidateBatch, EventFlag, Workspace
from midaz_streaming.conf import conf
from midaz_streaming.contract.ordering import get_resource
from midaz_streaming.mapping.base import TENANT
from midaz_streaming.mapping.declarations import TRANSACTION
from midaz_streaming.ops import drain

# A repair locks this many rows at a time.
_VERIFICATION_BATCH_SIZE = 500
# Rows that writers keep changing or locking are verified again for this long.
_RETRY_SECONDS = 10
_RETRY_INTERVAL_SECONDS = 0.25
# With the outbox off, nothing shows an event in flight, so it gets this long to arrive.
_BEST_EFFORT_INTERVAL_SECONDS = 3
# A repair needs confirmation to delete more than both this number and this share of a resource.
_MAX_DELETIONS, _MAX_DELETED_SHARE = 100, 0.1


class Auditor:
    """Compares the tables of `plan` with the event log, and the log with the topic.

    Args:
        plan: The tables to compare.
        options: What to compare, and whether to repair.
        report: Receives the results.
        stop: Ends the run with an `AuditError` once it is set.
        show_progress: Called after each batch.
    """

    def __init__(
        self,
        plan: Plan,
        options: AuditOptions,
        report: Report,
        stop: Flag,
        show_progress: Callable[[], None],
    ) -> None:
        self._plan, self._options, self._report = plan, options, report
        self._stop, self._show_progress = stop, show_progress
        self._tables: list[TrackedTable] = []
        # The tenants that this project has events for. Other deployments may share its topic.
        self._own_tenants = set(plan.selection.tenants)
        self._deletion_counts: Counter[int] = Counter()
        self._gone_counts: Counter[int] = Counter()
        self._busy_ids: set[str] = set()
        # By tenant, the earliest creation time of a Missing transaction.
        self._missing_since: dict[str, datetime] = {}
        # Why Missing transactions must not be published. Empty if they can be.
        self._orphan_error = ""

    def run(self, *, has_topic: bool) -> None:
        """Fill the report. Without `has_topic`, compare only the tables with the log."""
        with ExitStack() as stack:
            self._workspace = stack.enter_context(closing(Workspace()))
            self._sources = stack.enter_context(EventSources(self._plan, has_topic=has_topic))
            self._reconciler = Reconciler(self._options, self._sources)
            self._compare_log_with_topic()
            self._list_tables()
            pool = stack.enter_context(WorkerPool(self._reconciler, self._options.worker_count))
            self._scan_tables(pool)
            for event_ids in self._workspace.iter_unresolved_ids():
                self._resolve_entries(self._sources.history.find_entries(event_ids))
                self._finish_batch()
            if self._options.repair and not self._options.confirm_deletions:
                self._check_deletion_counts()
            if self._options.repair and self._missing_since:
                self._check_orphaned_transactions()
            self._verify_candidates(pool)
            if self._report.totals["published"] and not drain.relay_until_empty(
                conf.source, self._stop
            ):
                raise AuditError(DELIVERY_ERROR)
            if self._report.totals["withheld_transactions"]:
                if self._options.is_backfill:
                    raise AuditError(self._orphan_error)
                self._report.add_note(self._orphan_error)

    def _compare_log_with_topic(self) -> None:
        sources, report, since = self._sources, self._report, self._options.since
        if sources.has_topic and not (
            self._options.is_backfill or sources.reader.list_partitions()
        ):
            raise AuditError(
                f"The topic {sources.reader.topic} does not exist, so there is nothing to compare "
                "with. If nothing has been published yet, run streaming_backfill --send. Otherwise "
                "check STREAMING_BROKERS and STREAMING_CLOUDEVENTS_SOURCE, or create the topic."
            )
        sources.complete_log(self._finish_batch)
        topic = TopicComparison(sources, self._workspace, report) if sources.has_topic else None
        if topic:
            topic.read_topic(since, self._finish_batch)
        oldest_time = sources.start_time
        for positions in sources.history.iter_positions(since):
            self._workspace.add_published_ids([position[0] for position in positions])
            report.totals["events"] += len(positions)
            oldest_time = min(oldest_time, *[position[3] for position in positions])
            if topic:
                topic.match_positions(positions)
            self._finish_batch()
        if topic:
            topic.resolve_unmatched_records(self._finish_batch)
        if self._options.is_backfill:  # It skips whatever the log has.
            self._workspace.clear_flags()
        report.totals["imported"] = sources.importer.imported_count
        report.is_log_complete = sources.checkpoint.complete_since is None
        oldest_time = sources.checkpoint.complete_since or oldest_time
        report.sees_back_to = datetime.fromtimestamp(oldest_time / 1000, UTC)

    def _list_tables(self) -> None:
        combinations = self._sources.history.list_tenants(self._options.since)
        self._own_tenants.update(
            tenant for _, tenant, is_imported in combinations if not is_imported
        )
        published = {(key, tenant) for key, tenant, _ in combinations}
        self._tables = self._plan.list_tables(published, self._report)
        if self._options.is_backfill:
            self._tables = list(filter(self._can_backfill, self._tables))

    def _can_backfill(self, table: TrackedTable) -> bool:
        mapping = table.mapping
        label = mapping.model._meta.label
        # Outdated and suppressed rows have entries, which name their tenants.
        has_entries = self._options.refresh or self._options.include_suppressed
        if not (table.tenant or TENANT in mapping.columns or has_entries):
            raise ImproperlyConfigured(
                f"{'The resolver' if conf.tenant_resolver else 'A backfill'} can't know the tenant "
                f"of an old {label}. Map tenantId, or give --tenant if all the rows of this "
                "database are one tenant's."
            )
        if self._options.before and mapping.find_time_column("createdAt") is None:
            advice = (
                f"Map createdAt in {mapping.tracked.describe_option('fields')}, or drop --before."
            )
            if mapping.resource == TRANSACTION:
                raise ImproperlyConfigured(advice)
            self._report.add_note(f"Left out {label}, whose age is unknown. {advice}")
            return False
        return True

    def _scan_tables(self, pool: WorkerPool) -> None:
        for index, table in enumerate(self._tables):
            batches = ((table, keys) for keys in table.iter_keys(self._options.since))
            for result in pool.map_batches("scan_rows", batches):
                self._store_scan_result(index, result)
                self._finish_batch()

    def _store_scan_result(self, table_index: int, result: ScanResult) -> None:
        self._report.merge(result.report)
        self._own_tenants |= result.imported_tenants
        for tenant, created in result.missing_since.items():
            self._missing_since[tenant] = min(created, self._missing_since.get(tenant, created))
        self._workspace.add_claimed_ids(result.claimed_ids)
        for stage, identities in result.candidates.items():
            self._workspace.add_candidates(CandidateBatch(stage, 0, table_index, identities))
        count = self._workspace.add_candidates(CandidateBatch(0, 0, table_index, result.deletions))
        self._deletion_counts[table_index] += count
        if any(identity.key is None for identity in result.deletions):
            self._gone_counts[table_index] += count

    def _resolve_entries(self, entries: list[Entry]) -> None:
        """Find the rows of entries that the scan has not claimed, or that have a flag."""
        flags = self._workspace.get_flags([entry.event_id for entry in entries])
        matched_ids = self._revisit_rows(entries, flags)
        gone_entries: dict[int, list[Entry]] = defaultdict(list)
        for entry in entries:
            if entry.key not in self._plan.event_keys:
                self._report_untracked_entry(entry, flags.get(entry.event_id))
            elif entry.event_id in matched_ids:
                continue
            elif entry.is_imported and entry.tenant not in self._own_tenants:
                self._report.totals["foreign_events"] += 1
            else:
                for index in self._select_tables(entry):
                    gone_entries[index].append(entry)
        for index, table_entries in gone_entries.items():
            self._queue_gone_rows(index, table_entries, flags)

    def _revisit_rows(self, entries: list[Entry], flags: dict[str, EventFlag]) -> set[str]:
        """Scan or queue the entries' rows that exist, and return the ids of their entries."""
        matched_ids = set()
        for index, table in enumerate(self._tables):
            flagged_keys, unscanned_keys = set(), set()
            for entry, key in table.match_entries(entries):
                matched_ids.add(entry.event_id)
                if entry.event_id in flags:
                    flagged_keys.add(key)
                elif self._options.since:
                    unscanned_keys.add(key)
            if unscanned_keys:
                result = self._reconciler.scan_rows(table, list(unscanned_keys))
                self._store_scan_result(index, result)
            self._queue_rows(index, flagged_keys)
        return matched_ids

    def _select_tables(self, entry: Entry) -> list[int]:
        """Return one table for each major version that the entry's row would be in."""
        indexes: dict[int, int] = {}
        for index, table in enumerate(self._tables):
            if self._plan.is_exhaustive(table) and table.may_own_entry(entry):
                indexes.setdefault(table.mapping.major_version, index)
        return list(indexes.values())

    def _queue_gone_rows(
        self, index: int, entries: list[Entry], flags: dict[str, EventFlag]
    ) -> None:
        table = self._tables[index]
        identities, flagged = {}, []
        for entry in entries:
            if entry.row_id not in table.queries.excluded_ids:
                tenant = (table.tenant or entry.tenant) if table.is_per_tenant else ""
                identity = identities[entry.row_id, tenant] = RowIdentity(
                    None, entry.row_id, tenant
                )
                if entry.event_id in flags:
                    flagged.append(identity)
        result = self._reconciler.scan_gone_rows(table, list(identities.values()))
        self._store_scan_result(index, result)
        self._workspace.add_candidates(CandidateBatch(0, 0, index, flagged))
        orphan_ids = {row.row_id for row in (*result.deletions, *result.candidates[0])}
        tenants = {entry.row_id: entry.tenant for entry in entries if entry.row_id in orphan_ids}
        renamed_rows = table.find_renamed_rows(tenants)
        for former_id, row in renamed_rows.items():
            self._workspace.add_renamed_row(index, row.row_id, tenants.get(former_id, ""))
        self._queue_rows(index, {row.key for row in renamed_rows.values()})

    def _queue_rows(self, index: int, keys: set[object]) -> None:
        if not keys:
            return
        table, result = self._tables[index], ScanResult(Report())
        rows = table.read_rows(keys)
        stages = table.get_stages(rows)
        for identity in table.identify_rows(rows):
            result.candidates[stages[identity.key]].append(identity)
        self._store_scan_result(index, result)

    def _report_untracked_entry(self, entry: Entry, flag: EventFlag | None) -> None:
        """Report a lost or conflicting event that no row can rebuild, such as a custom one."""
        selection = self._plan.selection
        if flag and not (selection.resource or selection.tenants or selection.database):
            finding = Finding.LOST if flag == EventFlag.LOST else Finding.ALTERED
            self._report.add_finding(
                finding, get_resource(entry.key), entry.row_id or entry.event_id
            )
            self._report.totals["unrepairable"] += 1

    def _check_deletion_counts(self) -> None:
        indexes_by_resource = defaultdict(list)
        for index, table in enumerate(self._tables):
            indexes_by_resource[table.mapping.resource, table.mapping.major_version].append(index)
        for (resource, _), indexes in indexes_by_resource.items():
            count = sum(self._deletion_counts[index] for index in indexes)
            if count <= _MAX_DELETIONS:
                continue
            total = sum(self._tables[i].count_rows() + self._gone_counts[i] for i in indexes)
            if count > total * _MAX_DELETED_SHARE:
                raise AuditError(
                    f"This would publish {resource}.deleted for {count:,} of {total:,} rows, so "
                    "nothing was published. If those rows are really gone, run it again with "
                    "--confirm-deletions. Otherwise check the database and the mapping of the id."
                )

    def _check_orphaned_transactions(self) -> None:
        orphan = find_orphaned_transaction(
            self._plan, self._tables, self._sources.history, self._missing_since, self._finish_batch
        )
        if orphan:
            self._orphan_error = (
                "No Missing transaction was published, because the log has transactions without "
                f"a row, such as {orphan.row_id!r}. If the mapping of id has changed, they are the "
                "same rows and consumers would book them twice: restore the mapping. If they were "
                "deleted, add their ids to STREAMING_AUDIT_EXCLUDE and run this again. "
                "streaming_audit --ids 1000 lists them as Orphan."
            )

    def _verify_candidates(self, pool: WorkerPool) -> None:
        interval = _RETRY_INTERVAL_SECONDS if conf.outbox else _BEST_EFFORT_INTERVAL_SECONDS
        while turn := self._workspace.get_next_turn():
            stage, attempt = turn
            if attempt or not conf.outbox:
                sleep(interval)
            batches, queued_batches = tee(self._iter_candidates(stage, attempt))
            inputs = ((self._build_verification_input(batch),) for batch in batches)
            results = pool.map_batches("verify_rows", inputs)
            for (report, retries), batch in zip(results, queued_batches, strict=True):
                self._report.merge(report)
                if attempt * interval < _RETRY_SECONDS:
                    self._workspace.add_candidates(
                        batch._replace(attempt=attempt + 1, rows=retries)
                    )
                else:
                    self._report.totals["busy_rows"] += len(retries)
                    self._busy_ids.update(identity.row_id for identity in retries)
                self._finish_batch()

    def _iter_candidates(self, stage: int, attempt: int) -> Iterator[CandidateBatch]:
        while batch := self._workspace.pop_candidates(stage, attempt, _VERIFICATION_BATCH_SIZE):
            yield batch

    def _build_verification_input(self, batch: CandidateBatch) -> VerificationInput:
        row_ids = [identity.row_id for identity in batch.rows]
        flags = {}
        if self._workspace.has_flags():
            entries = self._sources.history.read_logs(row_ids)
            flags = self._workspace.get_flags([entry.event_id for entry in entries])
        former_tenants = self._workspace.get_former_tenants(batch.table_index, row_ids)
        return VerificationInput(
            self._tables[batch.table_index],
            batch.rows,
            flags,
            former_tenants,
            self._busy_ids,
            has_orphaned_transactions=bool(self._orphan_error),
        )

    def _finish_batch(self) -> None:
        reset_queries()
        self._show_progress()
        if self._stop.is_set():
            raise AuditError("Stopped before the end. Nothing is lost: run it again.")
