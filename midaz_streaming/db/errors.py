"""Classifies database errors by each vendor's codes."""

from collections.abc import Iterator

from django.db import Error, InterfaceError, OperationalError

_MAX_CHAINED_ERRORS = 20

# Prefixes of PostgreSQL's SQLSTATEs and of SQLite's error names, and MySQL's error numbers.
_CONFLICT_STATES = ("40001", "40P01", "55P03", "SQLITE_BUSY", "SQLITE_LOCKED")
_CONFLICT_NUMBERS = (1020, 1205, 1213, 3572)
_DISCONNECT_STATES = ("08", "25P03", "25P04", "53300", "57P")
_DISCONNECT_NUMBERS = (1040, 1053, 1152, 1927, 2002, 2003, 2005, 2006, 2013, 2055, 4031)


def is_conflict(error: BaseException) -> bool:
    """Whether a deadlock, a lock timeout or a serialization failure caused `error`."""
    return any(
        _get_state(cause).startswith(_CONFLICT_STATES) or _get_number(cause) in _CONFLICT_NUMBERS
        for cause in _iter_database_errors(error)
    )


def is_disconnect(error: BaseException) -> bool:
    """Whether a connection that was lost, or could not be opened, caused `error`."""
    return any(
        isinstance(cause, InterfaceError)
        or _get_state(cause).startswith(_DISCONNECT_STATES)
        or _get_number(cause) in _DISCONNECT_NUMBERS
        # PostgreSQL's drivers have no SQLSTATE when the server sent no response.
        or (isinstance(cause, OperationalError) and not (_get_state(cause) or _get_number(cause)))
        for cause in _iter_database_errors(error)
    )


def _iter_database_errors(error: BaseException | None) -> Iterator[Error]:
    """Yield the errors in the chain of `error` that Django converted from a driver's."""
    for _ in range(_MAX_CHAINED_ERRORS):
        if error is None:
            return
        if isinstance(error, Error) and error.__cause__:
            yield error
        error = error.__cause__ or error.__context__


def _get_state(error: Error) -> str:
    if _get_number(error):  # MySQL's SQLSTATEs are too coarse.
        return ""
    for attribute in ("sqlstate", "pgcode", "sqlite_errorname"):
        if state := getattr(error.__cause__, attribute, None):
            return str(state)
    return ""


def _get_number(error: Error) -> int:
    return error.args[0] if error.args and isinstance(error.args[0], int) else 0
