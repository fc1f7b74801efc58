"""A run's working data, in a temporary file so that memory does not grow with the tables."""

import pickle
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

import msgspec

from midaz_streaming.audit.tables import RowIdentity
from midaz_streaming.db.sql import BATCH_SIZE

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32000;
CREATE TABLE published (event_id);
CREATE TABLE claimed (event_id);
CREATE TABLE flags (event_id PRIMARY KEY, flag) WITHOUT ROWID;
CREATE TABLE candidates (stage, attempt, table_index, row_id, tenant, version, row_key);
CREATE UNIQUE INDEX by_row ON candidates (table_index, row_id, tenant);
CREATE INDEX by_turn ON candidates (stage, attempt, table_index);
CREATE TABLE renamed (table_index, row_id, tenant, PRIMARY KEY (table_index, row_id));
"""


class EventFlag(IntEnum):
    """How the topic differs from an entry."""

    LOST = 1
    # The topic has the entry's id with another payload.
    CONFLICTING = 2


class CandidateBatch(NamedTuple):
    """Rows of one table that must be verified. Lower stages go first."""

    stage: int
    attempt: int
    table_index: int
    rows: list[RowIdentity]


class Workspace:
    """Holds sets of event ids, and a queue of candidates."""

    def __init__(self) -> None:
        # Without a name, SQLite creates a file that no other process can open.
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        """Delete the file."""
        self._database.close()

    def add_published_ids(self, event_ids: Collection[str]) -> None:
        """Record entries that must belong to a row."""
        self._insert_ids("published", event_ids)

    def add_claimed_ids(self, event_ids: Collection[str]) -> None:
        """Record entries whose row has been found."""
        self._insert_ids("claimed", event_ids)

    def iter_unresolved_ids(self) -> Iterator[list[str]]:
        """Yield batches of the entries that no row has claimed, or that have a flag."""
        self._database.execute(
            "CREATE TABLE unresolved AS SELECT event_id FROM published "
            "EXCEPT SELECT event_id FROM claimed UNION SELECT event_id FROM flags ORDER BY 1"
        )
        cursor = self._database.execute("SELECT event_id FROM unresolved")
        while rows := cursor.fetchmany(BATCH_SIZE):
            yield [event_id for (event_id,) in rows]

    def set_flags(self, event_ids: Iterable[str], flag: EventFlag) -> None:
        """Give the entries `flag`, in place of any other."""
        self._database.executemany(
            "REPLACE INTO flags VALUES (?, ?)", [(event_id, flag) for event_id in event_ids]
        )

    def clear_lost_flags(self, event_ids: Iterable[str]) -> None:
        """Record that the topic has these events, though not at the offsets of their entries."""
        self._database.executemany(
            "DELETE FROM flags WHERE event_id = ? AND flag = ?",
            [(event_id, EventFlag.LOST) for event_id in event_ids],
        )

    def clear_flags(self) -> None:
        """Remove every flag."""
        self._database.execute("DELETE FROM flags")

    def has_flags(self) -> bool:
        """Return whether any entry has a flag."""
        return self._database.execute("SELECT 1 FROM flags LIMIT 1").fetchone() is not None

    def get_flags(self, event_ids: Collection[str]) -> dict[str, EventFlag]:
        """Return the flags of those entries that have one."""
        rows = self._database.execute(
            "SELECT * FROM flags WHERE event_id IN (SELECT value FROM json_each(?))",
            [_encode_list(event_ids)],
        )
        return {event_id: EventFlag(flag) for event_id, flag in rows}

    def add_renamed_row(self, table_index: int, row_id: str, tenant: str) -> None:
        """Record that a row was published for `tenant` under another id."""
        self._database.execute(
            "REPLACE INTO renamed VALUES (?, ?, ?)", [table_index, row_id, tenant]
        )

    def get_former_tenants(self, table_index: int, row_ids: Collection[str]) -> dict[str, str]:
        """Return the tenant of each of `row_ids` that was published under another id."""
        rows = self._database.execute(
            "SELECT row_id, tenant FROM renamed "
            "WHERE table_index = ? AND row_id IN (SELECT value FROM json_each(?))",
            [table_index, _encode_list(row_ids)],
        )
        return dict(rows)

    def add_candidates(self, batch: CandidateBatch) -> int:
        """Queue the rows that are not queued yet, and return their number."""
        stage, attempt, table_index, rows = batch
        return self._database.executemany(
            "INSERT OR IGNORE INTO candidates VALUES (?, ?, ?, ?, ?, ?, ?)",
            [
                (
                    stage,
                    attempt,
                    table_index,
                    row.row_id,
                    row.tenant,
                    row.version,
                    pickle.dumps(row.key),
                )
                for row in rows
            ],
        ).rowcount

    def get_next_turn(self) -> tuple[int, int] | None:
        """Return the lowest stage and attempt that have candidates."""
        select = "SELECT stage, attempt FROM candidates ORDER BY stage, attempt LIMIT 1"
        turn: tuple[int, int] | None = self._database.execute(select).fetchone()
        return turn

    def pop_candidates(self, stage: int, attempt: int, size: int) -> CandidateBatch | None:
        """Remove and return up to `size` candidates of one table."""
        rows = self._database.execute(
            "SELECT rowid, table_index, row_id, tenant, version, row_key FROM candidates "
            "WHERE stage = ? AND attempt = ? ORDER BY table_index, rowid LIMIT ?",
            [stage, attempt, size],
        ).fetchall()
        if not rows:
            return None
        table_index = rows[0][1]
        rows = [row for row in rows if row[1] == table_index]
        self._database.execute(
            "DELETE FROM candidates WHERE rowid IN (SELECT value FROM json_each(?))",
            [_encode_list([row[0] for row in rows])],
        )
        identities = [
            RowIdentity(pickle.loads(key), row_id, tenant, version)
            for _, _, row_id, tenant, version, key in rows
        ]
        return CandidateBatch(stage, attempt, table_index, identities)

    def _insert_ids(self, table: str, event_ids: Collection[str]) -> None:
        statement = f"INSERT INTO {table} SELECT value FROM json_each(?)"
        self._database.execute(statement, [_encode_list(event_ids)])


def _encode_list(values: Collection[object]) -> str:
    """Return a parameter for `json_each`, which is several times faster than `executemany`."""
    return msgspec.json.encode(list(values)).decode()
