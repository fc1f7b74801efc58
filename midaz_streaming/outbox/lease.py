"""A named lock that one process holds at a time, and loses if it stops renewing it."""

import os
import socket
from contextlib import suppress
from secrets import token_hex

from django.db import IntegrityError
from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming import models
from midaz_streaming.db.clock import build_time_sql, monotonic
from midaz_streaming.db.sql import execute_and_count, execute_sql
from midaz_streaming.db.sqlite_lock import acquire_write_lock

LEASE_SECONDS = 10
RENEW_SECONDS = 3
_TABLE = models.Lease._meta.db_table
_PREFERRED_SUFFIX = "!"


def list_lease_holders(connection: BaseDatabaseWrapper) -> dict[str, str]:
    """Return the holder of each lease that has not expired, by the lease's name."""
    select = f"SELECT name, holder FROM {_TABLE} WHERE expires > {build_time_sql(connection)}"
    return dict(execute_sql(connection, select))


def prune_expired_leases(connection: BaseDatabaseWrapper) -> None:
    """Delete the leases that have expired."""
    _execute_write(connection, f"DELETE FROM {_TABLE} WHERE expires < {build_time_sql(connection)}")


def acquire_transaction_lock(connection: BaseDatabaseWrapper, name: str) -> None:
    """Block other callers with this `name` until the current transaction ends."""
    insert = f"INSERT INTO {_TABLE} (name, holder, expires) VALUES (%s, '', 0)"
    execute_sql(connection, insert, [name])
    execute_sql(connection, f"DELETE FROM {_TABLE} WHERE name = %s", [name])


def _execute_write(connection: BaseDatabaseWrapper, statement: str, *params: str) -> bool:
    with acquire_write_lock(connection):
        return execute_and_count(connection, statement, params) > 0


class Lease:
    """One process's claim on a lease. Each statement commits alone, so a stall holds no row lock.

    A `preferred` claim takes the lease over from a holder that is not preferred.
    """

    def __init__(self, name: str, *, preferred: bool = False) -> None:
        self.name, self.preferred = name, preferred
        host = socket.gethostname().encode("ascii", "replace").decode()[:200]
        suffix = _PREFERRED_SUFFIX if preferred else ""
        self._holder = f"{host}:{os.getpid()}:{token_hex(4)}{suffix}"
        self._renewed_at: float | None = None
        self._usable_at = 0.0

    def acquire(self, connection: BaseDatabaseWrapper) -> bool:
        """Take or renew the lease if possible, and return whether this process may use it."""
        now = monotonic()
        if self._renewed_at is None:
            self._renewed_at = now if self._claim_row(connection) else None
        elif now >= self._renewed_at + RENEW_SECONDS:
            self._renewed_at = now if self._replace_holder(connection, self._holder) else None
        return self._renewed_at is not None and now >= self._usable_at

    def release(self, connection: BaseDatabaseWrapper) -> None:
        """Delete the lease if this process holds it."""
        if self._renewed_at is not None:
            delete = f"DELETE FROM {_TABLE} WHERE name = %s AND holder = %s"
            _execute_write(connection, delete, self.name, self._holder)
            self._renewed_at = None

    def _claim_row(self, connection: BaseDatabaseWrapper) -> bool:
        now = build_time_sql(connection)
        select = f"SELECT holder, expires <= {now} FROM {_TABLE} WHERE name = %s"
        rows = execute_sql(connection, select, [self.name])
        if not rows:
            expires = build_time_sql(connection, LEASE_SECONDS)
            insert = f"INSERT INTO {_TABLE} (name, holder, expires) VALUES (%s, %s, {expires})"
            with suppress(IntegrityError):
                return _execute_write(connection, insert, self.name, self._holder)
            return False
        [(holder, is_expired)] = rows
        if is_expired:
            return self._replace_holder(connection, holder, f" AND expires <= {now}")
        if self.preferred and not holder.endswith(_PREFERRED_SUFFIX):
            # The holder learns of it at its next renewal, and then finishes its current work.
            self._usable_at = monotonic() + LEASE_SECONDS
            return self._replace_holder(connection, holder)
        return False

    def _replace_holder(
        self, connection: BaseDatabaseWrapper, holder: str, condition: str = ""
    ) -> bool:
        expires = build_time_sql(connection, LEASE_SECONDS)
        update = (
            f"UPDATE {_TABLE} SET holder = %s, expires = {expires} "
            f"WHERE name = %s AND holder = %s{condition}"
        )
        return _execute_write(connection, update, self._holder, self.name, holder)
