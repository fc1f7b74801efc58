"""Fails if the source uses an undocumented name of Django or a driver outside `orm`.

Ruff's SLF rule covers the names that start with an underscore. These are the ones that don't.
"""

import ast
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "midaz_streaming"
ATTRIBUTES = {
    *("run_on_commit", "in_atomic_block", "atomic_blocks", "commit_on_exit", "needs_rollback"),
    *("savepoint_ids", "savepoint_state", "errors_occurred", "execute_wrappers", "chunked_cursor"),
    *("mark_for_rollback_on_error", "is_in_memory_db", "mysql_is_mariadb", "isolation_level"),
    *("receivers", "sender_receivers_cache", "fast_deletes", "save_base", "for_update_sql"),
    *("query", "get_compiler", "as_sql", "cached_col", "alias_map"),
    *("Database", "pgconn", "transaction_status", "wrap_database_errors", "copy_expert"),
}
MODULES = ("django.db.models.sql", "django.db.models.deletion", "django.test.utils", "psycopg")
# `db` is below `orm` and cannot import it.
EXCEPTIONS = {("queues.py", "execute_wrappers"), ("sqlite_lock.py", "the driver's connection")}
STATEMENTS = ("PREPARE ", "COPY ")


def find_violations(tree, is_contrib):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name("url" | "parts"), attr="query"):
                pass  # The query string of a URL.
            case ast.Attribute(attr=name) if name in ATTRIBUTES:
                yield node.lineno, name
            case ast.Attribute(value=ast.Name("connection"), attr="connection"):
                yield node.lineno, "the driver's connection"
            case ast.keyword(arg="initialized_only" as name):
                yield node.lineno, name
            case ast.ImportFrom(module=str(name)) | ast.alias(name) if name.startswith(MODULES):
                yield node.lineno, name
            case ast.Call(func=ast.Name("wrap_method")) if not is_contrib:
                yield node.lineno, "a patch by wrap_method()"
            case ast.Constant(str(text)) if text.startswith(STATEMENTS):
                yield node.lineno, text.split()[0]


def main():
    messages = [
        f"{path.relative_to(SOURCE.parent)}:{line}: {name} belongs in orm"
        for path in sorted(SOURCE.rglob("*.py"))
        if not {"orm", "migrations"} & set(path.relative_to(SOURCE).parts)
        for line, name in find_violations(
            ast.parse(path.read_text()), path.parent.name == "contrib"
        )
        if (path.name, name) not in EXCEPTIONS
    ]
    sys.exit("\n".join(messages) or None)


if __name__ == "__main__":
    main()
