"""Prunes the event log in small batches.

When an entry's retention ends, it deletes the entries that it supersedes and is never examined
again. So a superseded entry stays for the retention, and pruning needs no scan of the table.
"""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any, NamedTuple

from midaz_streaming.conf import conf
from midaz_streaming.db.clock import build_time_sql, monotonic
from midaz_streaming.db.sql import BATCH_SIZE, build_in_list, execute_sql
from midaz_streaming.mapping.digests import get_digester
from midaz_streaming.models import EntryKind
from midaz_streaming.outbox.event_log import PUBLISHED_KINDS_SQL
from midaz_streaming.outbox.poller import OutboxPoller
from midaz_streaming.outbox.repository import OutboxRepository

_BATCH_SIZE = 500
_IDLE_SECONDS = 60
_BATCH_INTERVAL_SECONDS = 0.1

# Joins each `newer` entry to the `older` ones that it supersedes: those of the same row with the
# same event key or, if `newer` is a `deleted` event, with the same resource. An entry without a
# sequence is compared by time. A suppressed write supersedes only other suppressed writes.
_SUPERSEDED_SQL = f"""
SELECT older.event_id, older.tenant, newer.tenant, older.schema_name, newer.schema_name
FROM {{table}} newer JOIN {{table}} older
ON older.row_hash = newer.row_hash AND older.sequence <= newer.sequence
WHERE newer.event_id IN ({{ids}})
AND older.source = newer.source AND older.schema_version = newer.schema_version
AND older.tenant = newer.tenant AND older.schema_name = newer.schema_name
AND (older.sequence > 0 AND older.sequence < newer.sequence
    OR older.sequence = 0 AND older.logged_at < newer.logged_at)
AND (older.kind + 0 = {EntryKind.SUPPRESSED}
    OR older.kind + 0 IN {PUBLISHED_KINDS_SQL} AND newer.kind + 0 IN {PUBLISHED_KINDS_SQL})
AND (older.event_key = newer.event_key
    OR REPLACE(newer.event_key, '.deleted', '.') = SUBSTR(older.event_key, 1,
        LENGTH(newer.event_key) - LENGTH('deleted'))
    AND newer.event_key NOT LIKE 'transaction.%')
LIMIT {BATCH_SIZE}
"""


class _ExpiredEntry(NamedTuple):
    event_id: Any
    kind: int
    event_key: str
    schema_version: str
    digest_size: int
    row_hash: int
    tenant: str
    schema: str
    sequence: int
    logged_at: int


class EventLogPruner:
    """A periodic task that runs in the process that polls the source."""

    is_busy = False

    def __init__(self, poller: OutboxPoller) -> None:
        self._poller = poller
        self._run_at = 0.0

    @property
    def run_at(self) -> float:
        """The `monotonic()` time of the next batch. A backlog is drained first."""
        return self._run_at if self._poller.is_leader and not self._poller.has_backlog else inf

    def run(self, repository: OutboxRepository | None) -> None:
        """Prune one batch."""
        assert repository is not None
        self._run_at = monotonic() + _IDLE_SECONDS  # Also after an error.
        if prune_event_log(repository):
            self._run_at = monotonic() + _BATCH_INTERVAL_SECONDS


def prune_event_log(repository: OutboxRepository) -> bool:
    """Process one batch of entries whose retention has ended. Return whether there were any."""
    with repository.open_read():
        expired = _read_expired_entries(repository)
    if not expired:
        return False
    custom = [entry for entry in expired if _is_custom_event(entry, repository)]
    tracked = set(expired).difference(custom)
    table = repository.table.event_log
    with repository.open_transaction():
        superseded_ids, has_more = _find_superseded_ids(repository, tracked)
        deleted_ids = [*superseded_ids, *(entry.event_id for entry in custom)]
        _execute_for_ids(repository, f"DELETE FROM {table}", deleted_ids)
        if not has_more:
            processed_ids = [entry.event_id for entry in tracked]
            _execute_for_ids(
                repository, f"UPDATE {table} SET retention_start = NULL", processed_ids
            )
    return True


def _read_expired_entries(repository: OutboxRepository) -> list[_ExpiredEntry]:
    horizon = build_time_sql(repository.connection, -conf.event_log_retention_days * 86_400)
    rows = execute_sql(
        repository.connection,
        "SELECT event_id, kind, event_key, schema_version, LENGTH(digest), row_hash, tenant, "
        f"schema_name, sequence, logged_at FROM {repository.table.event_log} "
        f"WHERE kind IN ({EntryKind.DELIVERED}, {EntryKind.IMPORTED}, {EntryKind.SUPPRESSED}) "
        f"AND retention_start < {horizon} AND source = %s LIMIT {_BATCH_SIZE}",
        [repository.source],
    )
    return [_ExpiredEntry(*row) for row in rows]


def _is_custom_event(entry: _ExpiredEntry, repository: OutboxRepository) -> bool:
    """Only the source's own service knows its mappings, so a relay for another one can't tell."""
    return (
        repository.source == conf.source
        and entry.digest_size == 0
        and get_digester(entry.event_key, entry.schema_version) is None
    )


def _find_superseded_ids(
    repository: OutboxRepository, entries: Iterable[_ExpiredEntry]
) -> tuple[set[Any], bool]:
    """Return ids of the entries that `entries` supersede, and whether there may be more."""
    newest_ids = {}
    for entry in sorted(entries, key=lambda entry: (entry.sequence, entry.logged_at)):
        row = (entry.row_hash, entry.tenant, entry.schema)
        newest_ids[row, entry.kind, entry.event_key, entry.schema_version] = entry.event_id
    select = _SUPERSEDED_SQL.format(
        table=repository.table.event_log,
        ids=build_in_list(list(newest_ids.values()))[0],
    )
    rows = execute_sql(repository.connection, select)
    # MySQL's collations ignore case, but two tenants may differ only by it.
    ids = {
        event_id
        for event_id, tenant, newer_tenant, schema, newer_schema in rows
        if (tenant, schema) == (newer_tenant, newer_schema)
    }
    return ids, len(rows) == BATCH_SIZE and bool(ids)


def _execute_for_ids(repository: OutboxRepository, statement: str, ids: Sequence[Any]) -> None:
    if ids:
        in_list, params = build_in_list(ids)
        execute_sql(repository.connection, f"{statement} WHERE event_id IN ({in_list})", params)
