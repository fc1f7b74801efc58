"""Builds a long history by copying real rows and their events."""

from datetime import UTC, datetime, timedelta
from uuid import UUID

from confluent_kafka import Producer
from django.conf import settings

from benchmarks.workloads.commands import execute_sql, list_columns
from benchmarks.workloads.timing import measure_median_seconds, measure_writes
lazy from midaz_streaming.ops.lookup import EventLookup
lazy from midaz_streaming.testing import capture

EVENT_LOG = "midaz_streaming_eventlogentry"
TEMPLATE_COUNT = 1000
KEY_COLUMNS = {"ledger_transaction": ["id"], "ledger_operation": ["id", "transaction_id"]}
# Each copy replaces the last eight characters of every id with its own index.
_PREFIX_LENGTH = 28
_SUFFIX_PLACEHOLDER = "@@@@@@@@"


def create_history(transaction_count, recent_count, with_events):
    """Store transactions, of which all but the last `recent_count` are three days old."""
    templates = _create_templates()
    producer = Producer(settings.PRODUCER_OPTIONS)
    for table in KEY_COLUMNS:
        execute_sql(f"CREATE TABLE template_{table} AS SELECT * FROM {table}")
    execute_sql("TRUNCATE ledger_transaction CASCADE")
    indexes = execute_sql(
        "SELECT indexname, indexdef FROM pg_indexes WHERE tablename = 'ledger_operation' "
        "AND indexname NOT LIKE '%pkey'"
    )
    for index_name, _ in indexes:
        execute_sql(f"DROP INDEX {index_name}")
    execute_sql("SET session_replication_role = replica")  # Skips foreign key checks.
    old_copy_count = (transaction_count - recent_count) // TEMPLATE_COUNT
    for copy_index in range(transaction_count // TEMPLATE_COUNT):
        suffix = f"{copy_index:08x}"
        created_at = datetime.now(UTC)
        if copy_index < old_copy_count:
            created_at -= timedelta(days=3)
        for table in KEY_COLUMNS:
            _copy_rows(table, suffix, created_at)
        if with_events:
            _produce_copies(producer, templates, suffix, created_at)
    assert not producer.flush(60)
    for _, definition in indexes:
        execute_sql(definition)
    for column in ("created_at", "updated_at"):
        execute_sql(f"CREATE INDEX ON ledger_transaction ({column})")
    execute_sql("VACUUM ANALYZE")
    execute_sql("CHECKPOINT")


def _create_templates():
    """Return the body and the event of each real transaction, with placeholders in its ids."""
    with capture() as events:
        measure_writes("transactions.prepare_bulk_create", 1, TEMPLATE_COUNT)
    assert len(events) == TEMPLATE_COUNT
    templates = []
    for event in events:
        body = event.body.decode()
        operation_ids = [operation["id"] for operation in event.data["operations"]]
        for row_id in (event.subject, *operation_ids):
            body = body.replace(row_id, row_id[:_PREFIX_LENGTH] + _SUFFIX_PLACEHOLDER)
        templates.append((body, event))
    return templates


def _copy_rows(table, suffix, created_at):
    names = list_columns(table)
    expressions = dict.fromkeys(("created_at", "updated_at"), f"'{created_at.isoformat()}'")
    for name in KEY_COLUMNS[table]:
        expressions[name] = f"(LEFT({name}::text, {_PREFIX_LENGTH}) || '{suffix}')::uuid"
    selected = ", ".join(expressions.get(name, name) for name in names)
    execute_sql(f"INSERT INTO {table} ({', '.join(names)}) SELECT {selected} FROM template_{table}")


def _produce_copies(producer, templates, suffix, created_at):
    milliseconds = int(created_at.timestamp() * 1000)
    for body, event in templates:
        # A UUIDv7 begins with its time.
        event_id = f"{milliseconds:012x}{UUID(event.id).hex[12:24]}{suffix}"
        ids = {
            "ce-subject": event.subject[:_PREFIX_LENGTH] + suffix,
            "ce-id": str(UUID(event_id)),
        }
        producer.produce(
            settings.TOPIC,
            body.replace(_SUFFIX_PLACEHOLDER, suffix),
            "default",
            headers=dict(event.headers) | ids | {"ce-time": created_at.isoformat()},
            timestamp=milliseconds + 1,
        )
    while len(producer) > 20_000:
        producer.poll(0.05)


def fill_event_log(entry_count):
    """Copy the log's first entry for other subjects, and return that entry's subject."""
    [(subject,)] = execute_sql(f"SELECT subject FROM {EVENT_LOG} LIMIT 1")
    random_hash = "hashint8extended(n, 0)"
    expressions = {
        "event_id": "lpad(to_hex(n), 32, '0')::uuid",
        "subject": "md5(n::text)::uuid::text",
        "row_hash": random_hash,
        "ordering_key": random_hash,
    }
    names = list_columns(EVENT_LOG)
    selected = ", ".join(expressions.get(name, f'"{name}"') for name in names)
    # Building the indexes afterwards is much faster.
    indexes = execute_sql(
        "SELECT indexname, indexdef FROM pg_indexes WHERE indexname LIKE 'midaz_log_%'"
    )
    for index_name, _ in indexes:
        execute_sql(f"DROP INDEX {index_name}")
    execute_sql(
        f"INSERT INTO {EVENT_LOG} SELECT {selected} "
        f"FROM (SELECT * FROM {EVENT_LOG} LIMIT 1) entry, generate_series(1, {entry_count}) n"
    )
    for _, definition in indexes:
        execute_sql(definition)
    execute_sql(f"ANALYZE {EVENT_LOG}")
    return subject


def measure_timeline(subject):
    def list_events():
        assert len(EventLookup("default").build_timeline(subject).list_events()) == 1

    return measure_median_seconds(list_events, 30)
