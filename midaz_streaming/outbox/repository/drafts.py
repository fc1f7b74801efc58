"""The statements on drafts."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from midaz_streaming.contract.ordering import get_resource
from midaz_streaming.db import vendors
from midaz_streaming.db.sql import (
    BATCH_SIZE,
    build_in_condition,
    build_in_list,
)
from midaz_streaming.models import decode_stored_event
from midaz_streaming.outbox.lease import list_lease_holders
from midaz_streaming.outbox.record import OutboxRecord
from midaz_streaming.outbox.repository.base import OPTIONAL_COLUMNS, BaseRepository
from midaz_streaming.outbox.repository.encoding import (
    DRAFT_BASE,
    compute_sequence,
    get_unit_lease_name,
)


class DraftRepository(BaseRepository):
    """The part of `OutboxRepository` that reads and finalizes drafts."""

    def read_drafts(
        self,
        unit_ids: Collection[int],
        *,
        after: OutboxRecord | None = None,
        lock: bool = False,
    ) -> list[OutboxRecord]:
        """Return the next batch of the drafts of `unit_ids`, ordered by unit and id.

        Args:
            unit_ids: The units of work.
            after: The last record of the previous batch.
            lock: Lock the rows, and omit those that another transaction has locked.
        """
        condition = self._build_draft_condition(unit_ids, after)
        suffix = vendors.build_lock_clause(self.connection, skip_locked=True) if lock else ""
        return self._load_drafts(self._select_drafts(condition, (), suffix))

    def read_row_drafts(
        self,
        mapping_label: str,
        row_keys: Collection[str],
        unit_id: int | None = None,
        *,
        lock: bool = False,
    ) -> list[OutboxRecord]:
        """Return the drafts of some tracked rows: of `unit_id`, or else of any unit of work."""
        unit_ids = None if unit_id is None else [unit_id]
        suffix = vendors.build_lock_clause(self.connection) if lock else ""
        keys, params = build_in_condition(self.connection, list(row_keys))
        records: list[OutboxRecord] = []
        while True:
            condition = self._build_draft_condition(unit_ids, records[-1] if records else None)
            condition += f" AND model_label = %s AND row_key {keys}"
            rows = self._select_drafts(condition, [mapping_label, *params], suffix)
            batch = self._load_drafts(rows)
            records += batch
            if not batch or len(batch) == len(rows) < BATCH_SIZE:
                return records

    def has_drafts(
        self, unit_ids: Collection[int] | None = None, after: OutboxRecord | None = None
    ) -> bool:
        """Return whether `unit_ids`, or else any unit of work, has a draft beyond `after`."""
        condition = self._build_draft_condition(unit_ids, after)
        return self._find_first_id(condition) is not None

    def _build_draft_condition(
        self, unit_ids: Collection[int] | None, after: OutboxRecord | None
    ) -> str:
        condition = f"due >= {DRAFT_BASE}"
        if unit_ids is not None:
            condition = f"due IN ({build_in_list([DRAFT_BASE + unit for unit in unit_ids])[0]})"
        if after is None:
            return condition
        return f"{condition} AND {self._build_cursor_sql((DRAFT_BASE + after.unit_id, after.id))}"

    def get_draft_ages(self) -> dict[int, float]:
        """Return the age in seconds of the oldest draft of each unit of work that has any."""
        ages: dict[int, float] = {}
        last_due = DRAFT_BASE - 1
        while rows := self._execute(
            f"SELECT due, {self._now} - created FROM {self._name} "
            f"WHERE topic = %s AND due > {last_due} ORDER BY due, id LIMIT 100"
        ):
            for due, age_ms in rows:
                ages.setdefault(due - DRAFT_BASE, age_ms / 1000)
            last_due = rows[-1][0]
        return ages

    def filter_units_without_lease(self, unit_ids: Collection[int]) -> set[int]:
        """Return the `unit_ids` whose heartbeat is missing or has expired."""
        holders = list_lease_holders(self.connection) if unit_ids else {}
        return {unit_id for unit_id in unit_ids if get_unit_lease_name(unit_id) not in holders}

    def update_drafts(self, records: Iterable[OutboxRecord], *, reserve: bool = False) -> None:
        """Store `records` over their rows, where those are still drafts.

        Each becomes parked if it has a `reason`, stays a draft if `is_draft` is set, and otherwise
        becomes pending, or reserved with `reserve`.
        """
        self._rewrite_records(records, f"due >= {DRAFT_BASE}", reserve=reserve)

    def get_last_record_ids(self, records: Iterable[OutboxRecord]) -> set[int]:
        """Return the ids of the `records` that are the newest rows of their ordering keys."""
        return {
            record.id
            for record in records
            if not self._execute(
                f"SELECT id FROM {self._name} WHERE LOWER(topic) = %s "
                f"AND family = {record.ordering_key} AND id > {record.id} "
                f"AND {self._build_resource_sql(get_resource(record.event.key))} "
                "ORDER BY family, id LIMIT 1"
            )
        }

    def _select_drafts(self, condition: str, params: Sequence[Any], suffix: str) -> list[Any]:
        columns = f"created, {self._now} - created, {', '.join(OPTIONAL_COLUMNS)}"
        return self._select_rows(condition, params, columns=columns, suffix=suffix)

    def _load_drafts(self, rows: list[tuple[Any, ...]]) -> list[OutboxRecord]:
        records = []
        for row, body in self._load_bodies(rows):
            due, row_id, _, _, stored_headers, partition_key, ordering_key, *details = row
            created, age_ms, schema, mapping_label, row_key, reason, error = details
            records.append(
                OutboxRecord(
                    decode_stored_event(stored_headers, body, self.topic, partition_key),
                    ordering_key,
                    id=row_id,
                    schema=schema,
                    mapping_label=mapping_label,
                    row_key=row_key,
                    reason=reason,
                    error=error,
                    is_draft=True,
                    unit_id=due - DRAFT_BASE,
                    age_seconds=age_ms / 1000,
                    sequence=compute_sequence(created, row_id),
                )
            )
        return records
