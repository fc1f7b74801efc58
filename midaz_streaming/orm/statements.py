"""Edits and observes the SQL statement that Django executes for a write."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db.models import Model


@contextmanager
def intercept_statements(
    connection: Any,
    model: type[Model],
    keyword: str,
    *,
    edit_sql: Callable[[str], str] = str,
    read_cursor: Callable[[Any], object] | None = None,
) -> Iterator[None]:
    """Intercept the statements in which `keyword` precedes the table of `model`.

    Args:
        connection: The connection that executes them.
        model: The model whose table they write.
        keyword: "INTO" for an insert, "UPDATE", or "DELETE FROM".
        edit_sql: Returns the SQL to execute. The project's execute wrappers see its result.
        read_cursor: Is called with the cursor after each execution.
    """
    marker = f"{keyword} {connection.ops.quote_name(model._meta.db_table)}"

    def execute_edited(execute: Any, sql: str, params: Any, many: bool, context: Any) -> Any:
        if marker not in sql:
            return execute(sql, params, many, context)
        result = execute(edit_sql(sql), params, many, context)
        if read_cursor is not None:
            read_cursor(context["cursor"])
        return result

    connection.execute_wrappers.insert(0, execute_edited)
    try:
        yield
    finally:
        connection.execute_wrappers.remove(execute_edited)


@contextmanager
def collect_returned_keys(connection: Any, model: type[Model], keyword: str) -> Iterator[list[Any]]:
    """Add a RETURNING clause to such statements, and yield the list of the keys that it returns."""
    key_field = model._meta.pk
    column = connection.ops.quote_name(key_field.column)
    keys: list[Any] = []
    with intercept_statements(
        connection,
        model,
        keyword,
        edit_sql=lambda sql: f"{sql} RETURNING {column}",
        read_cursor=lambda cursor: keys.extend(
            key_field.to_python(key) for (key,) in cursor.fetchall()
        ),
    ):
        yield keys
