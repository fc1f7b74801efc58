"""Builds outbox backlogs by copying real outbox rows."""

import logging
import random
import time
from itertools import count

from django.db import connection, transaction

from benchmarks.workloads.commands import execute_sql, list_columns
from benchmarks.workloads.timing import measure_writes
lazy from midaz_streaming.outbox.process import close_relays

OUTBOX = "midaz_streaming_outboxevent"
TEMPLATE_COUNT = 1000
_GENERATED = {
    "id",
    "due",
    "created",
    "attempts",
    "last_error",
    "event_id",
    "headers",
    "family",
    "opens",
}
# Each fill continues these, because the event log would skip the events of an earlier round.
_copy_numbers = count()
_rng = random.Random(1)


def create_template_rows():
    """Publish transactions to an unreachable broker, and copy their rows to `template`."""
    measure_writes("transactions.prepare_bulk_create", 1, TEMPLATE_COUNT)
    logging.disable(logging.WARNING)  # The events are left unsent on purpose.
    close_relays(0.1)
    execute_sql(f"CREATE TABLE template AS SELECT * FROM {OUTBOX}")
    assert execute_sql("SELECT COUNT(*) FROM template")[0][0] == TEMPLATE_COUNT


def fill_outbox(row_count, delay_seconds, single_ordering_key, first_parked):
    """Replace the outbox's rows with copies that become available after `delay_seconds`."""
    names = [name for name in list_columns("template") if name not in _GENERATED]
    copied_columns = ", ".join(map(connection.ops.quote_name, names))
    first_available_at = int((time.time() + delay_seconds) * 1000)

    def copy_template(available_at, limit):
        """Each copy's events get their own ids and ordering keys."""
        prefix, suffix = "SUBSTR(event_id, 1, 28)", f"'{next(_copy_numbers):08x}'"
        if connection.vendor == "sqlite":
            event_id = f"{prefix} || {suffix}"
        else:
            event_id = f"CONCAT({prefix}, {suffix})"
        ordering = (
            "1, FALSE" if single_ordering_key else f"family / 2 + {_rng.getrandbits(61)}, opens"
        )
        # With the template's times, the sender would see a clock that was set back at each copy.
        created = int(time.time() * 1000)
        execute_sql(
            f"INSERT INTO {OUTBOX} "
            f"({copied_columns}, created, due, family, opens, event_id, headers) "
            f"SELECT {copied_columns}, {created}, {available_at}, {ordering}, {event_id}, "
            f"REPLACE(headers, event_id, {event_id}) FROM template ORDER BY id LIMIT {limit}"
        )

    execute_sql(f"{'DELETE FROM' if connection.vendor == 'sqlite' else 'TRUNCATE'} {OUTBOX}")
    with transaction.atomic():
        if first_parked:
            copy_template("NULL", 1)
            execute_sql(f"UPDATE {OUTBOX} SET reason = 'refused'")
        for copy_index, copied_count in enumerate(range(0, row_count, TEMPLATE_COUNT)):
            copy_template(first_available_at + copy_index, row_count - copied_count)
    if connection.vendor == "postgresql":
        execute_sql("CHECKPOINT")


def count_rows():
    return execute_sql(f"SELECT COUNT(*) FROM {OUTBOX}")[0][0]


def count_log_entries():
    return execute_sql("SELECT COUNT(*) FROM midaz_streaming_eventlogentry")[0][0]


def has_available_rows():
    now = int(time.time() * 1000)
    return bool(execute_sql(f"SELECT 1 FROM {OUTBOX} WHERE due <= {now} LIMIT 1"))


def park_rows():
    execute_sql(f"UPDATE {OUTBOX} SET due = NULL, reason = 'refused'")
