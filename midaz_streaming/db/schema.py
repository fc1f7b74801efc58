"""What a database allows on a table, and the errors that say that it does not."""

import sqlite3
from typing import NamedTuple

from django.db import DatabaseError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from midaz_streaming.db.sql import execute_sql

# SQLSTATE classes: a syntax error or an access rule violation, and an unsupported feature.
_POSTGRESQL_ERROR_CLASSES = ("42", "0A")
# An unknown column, table or function, and a denied table or column.
_MYSQL_ERROR_CODES = (1054, 1146, 1305, 1142, 1143)


class TableAccess(NamedTuple):
    """What the connection's role can do to a table that it deletes from."""

    # PostgreSQL's locking reads need the UPDATE privilege.
    can_lock: bool = True
    # They also apply the UPDATE policies, so they can skip rows that a DELETE reaches.
    has_row_security: bool = False
    # It is no view and has no rules, so a DELETE can count and return the rows that it removes.
    is_plain_table: bool = True
    has_all_columns: bool = True

    @property
    def locks_all_rows(self) -> bool:
        """Whether a locking read finds the same rows as a DELETE."""
        return self.can_lock and self.is_plain_table and not self.has_row_security


def inspect_table_access(connection: BaseDatabaseWrapper, model: type[Model]) -> TableAccess:
    """Return the access to the table of `model`. Only PostgreSQL needs a query for it."""
    if connection.vendor != "postgresql":
        return TableAccess()
    columns = [field.column for field in model._meta.local_concrete_fields]
    rows = execute_sql(
        connection,
        "SELECT has_any_column_privilege(oid, 'UPDATE') AND has_table_privilege(oid, 'SELECT'), "
        "row_security_active(oid), relkind IN ('r', 'p') AND NOT relhasrules, "
        "ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = pg_class.oid) @> %s::text[] "
        "FROM pg_class WHERE oid = to_regclass(%s)",
        [columns, connection.ops.quote_name(model._meta.db_table)],
    )
    return TableAccess(*rows[0]) if rows else TableAccess(has_all_columns=False)


def is_schema_error(connection: BaseDatabaseWrapper, error: BaseException) -> bool:
    """Return whether the database refused a statement because of its schema or privileges.

    A deadlock, a timeout or a lost connection is not such an error.
    """
    if not isinstance(error, DatabaseError):
        return False
    driver_error = error.__cause__
    if connection.vendor == "postgresql":
        state = getattr(driver_error, "sqlstate", None) or getattr(driver_error, "pgcode", None)
        return str(state).startswith(_POSTGRESQL_ERROR_CLASSES)
    if connection.vendor == "mysql":
        return bool(error.args) and error.args[0] in _MYSQL_ERROR_CODES
    return getattr(driver_error, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR


def does_error_abort_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Return whether any failed statement makes the rest of its transaction fail."""
    return connection.vendor == "postgresql"
