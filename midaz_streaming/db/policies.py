"""PostgreSQL's row-level security policies."""

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from midaz_streaming.db.sql import execute_sql

# The table has a policy for a single command, and no policy lets everyone read every row.
_HIDES_WRITABLE_ROWS = """
SELECT bool_or(polcmd <> '*') AND (
    bool_or(polcmd = 'r' AND NOT polpermissive) OR NOT bool_or(
        polcmd = 'r' AND polroles = '{0}' AND pg_get_expr(polqual, polrelid) = 'true'
    )
) FROM pg_policy WHERE polrelid = to_regclass(%s) AND row_security_active(polrelid)
"""


def can_write_hidden_rows(connection: BaseDatabaseWrapper, model: type[Model]) -> bool:
    """Return whether the role may be allowed to write other rows of `model` than it can read."""
    if connection.vendor != "postgresql":
        return False
    table = connection.ops.quote_name(model._meta.db_table)
    [(result,)] = execute_sql(connection, _HIDES_WRITABLE_ROWS, [table])
    return bool(result)
