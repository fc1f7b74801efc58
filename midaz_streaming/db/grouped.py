"""Reads the first rows of many groups, each through its own index range."""

from collections.abc import Mapping
from itertools import batched
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from midaz_streaming.db.sql import execute_sql

# SQLite allows 500 terms in a compound SELECT.
_MAX_UNION_TERMS = 250


def select_first_rows(
    connection: BaseDatabaseWrapper, select_template: str, limits: Mapping[int, int]
) -> list[Any]:
    """Run a query for each group, and return all the rows in no defined order.

    Args:
        connection: The database.
        select_template: A SELECT with the placeholders `{group}` and `{limit}`.
        limits: Maps each group's integer key to its row limit.
    """
    if not limits:
        return []
    if connection.vendor == "postgresql":  # One plan serves every group.
        values = ", ".join(f"({group}, {limit})" for group, limit in limits.items())
        select = select_template.format(group="group_key", limit="row_limit")
        return execute_sql(
            connection,
            f"SELECT head.* FROM (VALUES {values}) limits (group_key, row_limit), "
            f"LATERAL ({select}) head",
        )
    rows = []
    for batch in batched(limits.items(), _MAX_UNION_TERMS, strict=False):
        selects = [select_template.format(group=group, limit=limit) for group, limit in batch]
        union = " UNION ALL ".join(f"SELECT * FROM ({select}) head" for select in selects)
        rows += execute_sql(connection, union)
    return rows
