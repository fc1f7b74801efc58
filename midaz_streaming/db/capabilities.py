"""What each database vendor supports, where Django's `features` do not say."""

from django.db.backends.base.base import BaseDatabaseWrapper

# MariaDB refuses a statement over 16 MiB, and escaping can double the size of a value.
_MYSQL_MAX_VALUE_BYTES = 6 << 20


def can_store_value(connection: BaseDatabaseWrapper, value: bytes) -> bool:
    """Return whether `value` fits in one statement."""
    return len(value) <= _MYSQL_MAX_VALUE_BYTES or connection.vendor != "mysql"


def can_detect_tenant_isolation(connection: BaseDatabaseWrapper) -> bool:
    """Return whether the catalog shows which tables have separate rows for each tenant."""
    return connection.vendor == "postgresql"


def prefers_text_results(connection: BaseDatabaseWrapper) -> bool:
    """Return whether UUIDs and times are read faster when they are cast to text."""
    return connection.vendor == "postgresql"


def preserves_subquery_order(connection: BaseDatabaseWrapper) -> bool:
    """Return whether the database has FULL JOIN, and keeps a subquery's row order through it."""
    return connection.vendor == "postgresql"


def can_combine_statements(connection: BaseDatabaseWrapper) -> bool:
    """Return whether one `execute()` can run several statements, and give the result of each.

    Only psycopg 3.3 and later can, and only with client-side binding, which is Django's default.
    """
    if connection.vendor != "postgresql":
        return False
    options = connection.settings_dict["OPTIONS"]
    if options.get("server_side_binding") or options.get("cursor_factory"):
        return False
    with connection.cursor() as cursor:
        return hasattr(cursor, "set_result")
