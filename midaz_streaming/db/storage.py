"""A migration operation for tables that are used as queues."""

from contextlib import suppress
from typing import Any

from django.db import NotSupportedError, migrations, transaction


def build_compression_operation(app_label: str, model_name: str) -> migrations.RunPython:
    """Return a migration operation that makes PostgreSQL compress the `body` column with LZ4."""

    def set_compression(apps: Any, editor: Any) -> None:
        if editor.connection.vendor == "postgresql":
            table = editor.quote_name(apps.get_model(app_label, model_name)._meta.db_table)
            # LZ4 is much faster than the default, but some builds of PostgreSQL lack it.
            with suppress(NotSupportedError), transaction.atomic(editor.connection.alias):
                editor.execute(f"ALTER TABLE {table} ALTER body SET COMPRESSION lz4")

    return migrations.RunPython(
        set_compression, migrations.RunPython.noop, hints={"model_name": model_name}
    )
