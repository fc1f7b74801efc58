"""Rejects writes to tracked tables while the configuration is invalid.

It works on SQL statements, because after a failed self-check the ORM can't be patched.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.models import Model

from midaz_streaming.conf import conf

# The start of a statement that the ORM generates for a write. The group is the quoted table name.
_WRITE_STATEMENT = re.compile(
    r'(?:INSERT [A-Z ]*INTO|UPDATE|DELETE[^(]*? FROM) ((?:[`"][^`"]+[`"]\.?)+)'
)

_guarded_tables: set[str] = set()


def guard_tables(models: Iterable[type[Model]]) -> None:
    """Make each write statement on a table of `models` raise `conf.startup_error`."""
    _guarded_tables.clear()
    for model in models:
        for table_model in (model, *model._meta.all_parents):
            _guarded_tables.add(table_model._meta.db_table)
    connection_created.connect(_install_wrapper)
    for connection in connections.all(initialized_only=True):
        _install_wrapper(connection)


def _install_wrapper(connection: BaseDatabaseWrapper, **_: Any) -> None:
    if _reject_write not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _reject_write)


def _reject_write(
    execute: Callable[..., Any], sql: object, params: object, many: bool, context: dict[str, Any]
) -> Any:
    if conf.startup_error and isinstance(sql, str) and (match := _WRITE_STATEMENT.match(sql)):
        quoted_tables = map(context["connection"].ops.quote_name, _guarded_tables)
        if match[1] in quoted_tables:
            conf.require_valid_configuration()
    return execute(sql, params, many, context)
