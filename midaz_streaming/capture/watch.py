"""`watch()`: captures what raw SQL does to some rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import batched
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.db.models import QuerySet

from midaz_streaming.capture import deletes
from midaz_streaming.capture.changes import ChangeRecord, RowBatches
from midaz_streaming.capture.commit import get_change_log
from midaz_streaming.capture.recorder import (
    ChangeRecorder,
    ListRecorder,
    create_recorders,
    exclude_untracked_rows,
    get_watched_tables,
)
from midaz_streaming.conf import conf
from midaz_streaming.db.locks import acquire_database_write_lock
from midaz_streaming.db.sql import BATCH_SIZE
from midaz_streaming.mapping.base import RowKey
from midaz_streaming.orm.querysets import bypass_cache, copy_plain_queryset
from midaz_streaming.orm.writes import get_write_connection


@contextmanager
def watch(queryset: QuerySet[Any]) -> Iterator[None]:
    """Publish what the block does to some rows by any means, such as raw SQL.

    The block is an `atomic` block, and the rows are locked when it begins.

    Args:
        queryset: Existing rows of a tracked model, or of a model that a payload lists.

    Raises:
        ImproperlyConfigured: Streaming is enabled, and no event depends on the model.
    """
    queryset = copy_plain_queryset(queryset)
    connection = get_write_connection(queryset)
    recorders = []
    if conf.enabled:
        conf.require_valid_configuration()
        tables = get_watched_tables(queryset.model, connection.alias)
        if not tables:
            label = queryset.model._meta.label
            raise ImproperlyConfigured(f"watch() can't see {label}: it is not tracked.")
        recorders = create_recorders(connection, tables)
    with transaction.atomic(connection.alias), ExitStack() as stack:
        if recorders:
            acquire_database_write_lock(connection, recorders[0].table.owner)
            key_names = [recorder.table.owner._meta.pk.attname for recorder in recorders]
            rows = list(bypass_cache(queryset.using(connection.alias)).values_list(*key_names))
            for index, recorder in enumerate(recorders):
                keys = list(dict.fromkeys(row[index] for row in rows))
                stack.enter_context(_watch_rows(recorder, keys))
        yield


@contextmanager
def _watch_rows(recorder: ChangeRecorder, keys: list[RowKey]) -> Iterator[None]:
    key_batches = batched(keys, BATCH_SIZE, strict=False)
    states = exclude_untracked_rows(map(recorder.lock_states, key_batches))
    if isinstance(recorder, ListRecorder):
        yield
        recorder.record_changes(states)
        return
    snapshots = RowBatches[Any]()  # In case the block deletes the rows.
    for batch in states:
        snapshots.add_batch(deletes.read_before_images(recorder, batch, needs_snapshots=True))
    recorder.record_changes(states)
    entries = get_change_log(recorder.connection).entries
    first_index = len(entries)
    yield
    recorded_keys: set[RowKey] = set()  # The ORM's writes in the block have their own records.
    for entry in entries[first_index:]:
        if not isinstance(entry, ChangeRecord) or entry.is_list_change:
            continue
        if entry.table is recorder.table:
            recorded_keys.update(*entry.before_images)
    removed = RowBatches[Any]()
    for batch in snapshots:
        kept_keys = recorder.table.read_states(recorder.connection, batch).keys()
        removed_keys = batch.keys() - kept_keys - recorded_keys
        removed.add_batch({key: image for key, image in batch.items() if key in removed_keys})
    recorder.record_changes(removed)
