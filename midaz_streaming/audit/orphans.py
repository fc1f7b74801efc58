"""Finds published transactions that may be stored rows under an earlier `id` mapping.

After that mapping changes, each published row is Missing under its new id, and its former id is
an Orphan. The log does not link the two, so publishing the row could make consumers book it twice.
"""

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta

from midaz_streaming.audit.history import EPOCH, Entry, History
from midaz_streaming.audit.plan import Plan
from midaz_streaming.audit.tables import TrackedTable
from midaz_streaming.mapping.declarations import TRANSACTION

# A creation time may be ahead of the log's clock: it can be a date in another time zone.
_CREATION_TIME_MARGIN = timedelta(days=1)


def find_orphaned_transaction(
    plan: Plan,
    tables: list[TrackedTable],
    history: History,
    missing_since: Mapping[str, datetime],
    on_batch: Callable[[], None],
) -> Entry | None:
    """Return an entry that has no row and may be about a Missing transaction.

    `missing_since` has the earliest creation time of each tenant's Missing transactions. `--since`
    does not limit the search, because a recently updated row can have an older entry.
    """
    start_ms = (min(missing_since.values()) - EPOCH - _CREATION_TIME_MARGIN).total_seconds() * 1000
    tables = [table for table in tables if table.mapping.resource == TRANSACTION]
    for positions in history.iter_positions(None):
        event_ids = [event_id for event_id, _, _, logged_at in positions if logged_at >= start_ms]
        entries = [
            entry
            for entry in history.find_entries(event_ids)
            # An imported entry of another tenant may be another deployment's.
            if not entry.is_imported or entry.tenant in missing_since
        ]
        if orphans := _select_orphans(plan, tables, entries):
            return orphans[0]
        on_batch()
    return None


def _select_orphans(plan: Plan, tables: list[TrackedTable], entries: list[Entry]) -> list[Entry]:
    """Return the entries whose row should be in one of `tables`, and is in none."""
    expected_ids: set[str] = set()
    matched_ids: set[str] = set()
    for table in tables:
        matched_ids.update(entry.event_id for entry, _ in table.match_entries(entries))
        expected_ids.update(
            entry.event_id
            for entry in filter(table.may_own_entry, entries)
            if entry.row_id not in table.queries.excluded_ids
            and (plan.is_exhaustive(table) or entry.database == table.queries.alias)
        )
    orphan_ids = expected_ids - matched_ids
    return [entry for entry in entries if entry.event_id in orphan_ids]
