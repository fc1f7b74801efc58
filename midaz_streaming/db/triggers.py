"""Finds out whether a DELETE statement can leave a row in its table."""

from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming.db.sql import execute_sql

# MySQL and MariaDB have no entry, because their triggers can't cancel a DELETE without an error.
_TRIGGER_SQL = {
    # In `tgtype`, 8 is DELETE, 2 is BEFORE and 64 is INSTEAD OF. `ev_type` 4 is a DELETE rule.
    "postgresql": (
        "SELECT 1 FROM pg_class WHERE relname = %s AND ("
        "oid IN (SELECT tgrelid FROM pg_trigger WHERE tgtype & 8 > 0 AND tgtype & 66 > 0) "
        "OR oid IN (SELECT ev_class FROM pg_rewrite WHERE ev_type = '4'))"
    ),
    "sqlite": (
        "SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND tbl_name = %s "
        "AND sql LIKE '%%DELETE%%'"
    ),
}


def can_keep_deleted_rows(connection: BaseDatabaseWrapper, table_name: str) -> bool:
    """Return whether a trigger or a rule runs in place of a DELETE on the table."""
    statement = _TRIGGER_SQL.get(connection.vendor)
    return statement is not None and bool(execute_sql(connection, statement, [table_name]))
