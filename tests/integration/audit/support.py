"""Helpers for the tests of the audit, the backfill and the snapshot."""

import json
from contextlib import contextmanager
from io import StringIO

from confluent_kafka import TopicPartition
from django.core.management import CommandError, call_command
from django.db import connection
from django.test import override_settings

from midaz_streaming import flush
from midaz_streaming.models import EventLogCheckpoint, EventLogEntry
from midaz_streaming.outbox import process
from testproject.ledger.models import Transaction
from tests import wire
from tests.servers import wait_until


def run_audit(*arguments, wait=True):
    """Return the JSON report, after checking that the exit status agrees with it."""
    assert not wait or flush()
    output, has_failed = StringIO(), False
    try:
        call_command("streaming_audit", "--json", "--ids", "100000", *arguments, stdout=output)
    except CommandError:
        if not output.getvalue():
            raise
        has_failed = True
    report = json.loads(output.getvalue())
    assert has_failed == any(count for kind, count in report["counts"].items() if kind != "unknown")
    return report


def list_findings(*arguments, **options):
    """Return the ids of each kind of finding that occurs."""
    rows_by_kind = run_audit(*arguments, **options)["ids"]
    return {kind: sorted(row["id"] for row in rows) for kind, rows in rows_by_kind.items() if rows}


def list_ids(*rows):
    return sorted(str(row.pk) for row in rows)


@contextmanager
def disable_streaming():
    """Writes in this block leave neither an event nor an entry, unlike those in `suppress()`."""
    assert flush()
    with override_settings(STREAMING_ENABLED=False):
        yield


def simulate_upgrade():
    """Leave the database as the migration does if the events so far were published before it."""
    assert flush()
    process.close_relays()
    EventLogEntry.objects.all().delete()
    EventLogCheckpoint.objects.create(topic="", state="")


def write_by_sql(row, **values):
    """Update a row as another program would, or with no values delete it."""
    meta, quote = row._meta, connection.ops.quote_name
    key = meta.pk.get_db_prep_value(row.pk, connection)
    changes = ", ".join(f"{quote(name)} = %s" for name in values)
    action = f"UPDATE {meta.db_table} SET {changes}" if values else f"DELETE FROM {meta.db_table}"
    with connection.cursor() as cursor:
        cursor.execute(f"{action} WHERE {meta.pk.column} = %s", [*values.values(), key])
        assert cursor.rowcount == 1


def delete_records(kafka, stream, partition=0, up_to=-1):
    """Delete a partition's records before an offset, as retention does."""
    assert flush()
    admin = kafka.create_admin_client()
    [deletion] = admin.delete_records([TopicPartition(stream.topic, partition, up_to)]).values()
    deletion.result()


def recreate_topic(kafka, stream, **options):
    assert flush()
    process.close_relays()
    admin = kafka.create_admin_client()
    admin.delete_topics([stream.topic])[stream.topic].result()
    wait_until(lambda: stream.topic not in admin.list_topics(timeout=5).topics)
    kafka.create_topic(stream.topic, **options)


def copy_record(stream, record, value=None, **headers):
    """Return the arguments that produce `record` again, with some of its `ce-` headers changed."""
    changes = {f"ce-{name}": header for name, header in headers.items()}
    return {
        "topic": stream.topic,
        "key": record.key,
        "value": value or record.value,
        "headers": [item for item in (record.headers | changes).items() if item[1] is not None],
    }


def read_repair_records(stream):
    """Return the repaired records, with any duplicates."""
    assert flush()
    return [record for record in stream.read() if record.headers.get("ce-repaired") == "true"]


def summarize_topic(stream):
    assert flush()
    return [record.summary for record in wire.deduplicate_records(stream.read())]


def start_writers(processes, *seeds, **env):
    """Start a writer for each seed, and wait until they have written 30 transactions each."""
    writers = [
        processes.start_python("-m", "tests.integration.audit.writer", seed, **env)
        for seed in seeds
    ]
    target_count = Transaction.objects.count() + 30 * len(seeds)
    wait_until(lambda: Transaction.objects.count() >= target_count, 60)
    return writers
