"""The process's monotonic clock and the database's wall clock."""

import time
from functools import partial

from django.db.backends.base.base import BaseDatabaseWrapper

# Wrapped, so that a project's tests can't stop the relay's timers by patching `time.monotonic`.
monotonic = partial(time.monotonic)

# SQL for the milliseconds since 1970, by vendor. All hosts agree on it, whatever their clock skew.
NOW_SQL = frozendict(
    postgresql="(date_part('epoch', statement_timestamp()) * 1000)::bigint",
    mysql="(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000)",
    sqlite="CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
)


def build_time_sql(connection: BaseDatabaseWrapper, offset_seconds: float = 0) -> str:
    """Return SQL for the database's time plus `offset_seconds`, in milliseconds since 1970."""
    now = NOW_SQL[connection.vendor]
    return f"({now} + {int(offset_seconds * 1000)})" if offset_seconds else now
