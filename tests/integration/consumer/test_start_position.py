"""`streaming_consume --snapshot` and `--from-time`, with the read model of the manual."""

import shlex
from datetime import UTC, datetime

import pytest
from confluent_kafka import TopicPartition
from django.core.management import CommandError
from django.db import connection, models, transaction
from django.test.utils import isolate_apps

from midaz_streaming import DeadLetter, flush
from midaz_streaming.contract import snapshot
from midaz_streaming.contract.decode import decode_record
from midaz_streaming.kafka.reader import TopicReader
from midaz_streaming.models import InboxSnapshot
from midaz_streaming.testing import build_event, deliver
from tests.apps.shop.models import Effect
from tests.integration.consumer.conftest import run_local_consumer
from tests.manual import read_code
from tests.servers import wait_until
from tests.support import create_transaction, parametrize_databases, run_command


@pytest.fixture
def read_model(database, handler):
    """Register the handlers of the manual's read model, and yield its two models."""
    with isolate_apps("tests.apps.shop"):

        class Customer(models.Model):  # noqa: DJ008
            id = models.CharField(primary_key=True, max_length=64)
            email = models.TextField(default="")
            sequence = models.TextField(default="")
            is_deleted = models.BooleanField(default=False)

            class Meta:
                app_label, db_table = "shop", "read_model_customer"

        class Invoice(models.Model):  # noqa: DJ008
            id = models.CharField(primary_key=True, max_length=64)
            customer = models.ForeignKey(Customer, models.CASCADE)

            class Meta:
                app_label, db_table = "shop", "read_model_invoice"

    [code] = read_code("read-model.md")
    exec(code, {"handler": handler, "Customer": Customer, "Invoice": Invoice})
    with connection.schema_editor() as editor:
        editor.create_model(Customer)
        editor.create_model(Invoice)
    yield Customer, Invoice
    with connection.schema_editor() as editor:
        editor.delete_model(Invoice)
        editor.delete_model(Customer)


def test_documented_read_model_accepts_late_parent_and_ignores_older_state(read_model):
    customer_model, invoice_model = read_model

    def deliver_customer(name, sequence, **data):
        event = build_event(f"customer.{name}", data, subject="7")
        event.headers["ce-sequence"] = f"{sequence:019}"
        deliver(event)
        return customer_model.objects.values_list("email", "is_deleted").get()

    deliver(build_event("invoice.created", {"customer": "7"}, subject="1"))
    assert deliver_customer("updated", 10, email="new@example.com") == ("new@example.com", False)
    assert invoice_model.objects.get().customer.email == "new@example.com"
    assert deliver_customer("created", 9, email="old@example.com") == ("new@example.com", False)
    assert deliver_customer("deleted", 12) == ("", True)
    assert deliver_customer("updated", 11, email="late@example.com") == ("", True)


def record_event(event):
    Effect.objects.create(name=f"- - {event.id}")


def build_record(service, key, event_id, subject, sequence, **changes):
    return service.build_record(
        key, event_id, subject=subject, sequence=f"{sequence:019}", **changes
    )


def write_snapshot(service, path, records, offset=0, snapshot_id="first", topic_id=None):
    topic, now = service.ledger.topic, datetime.now(UTC)
    with TopicReader(topic) as reader:
        topic_id = topic_id or reader.get_topic_id()
    header = snapshot.SnapshotHeader(
        snapshot_id, service.ledger.source, topic, topic_id, {0: offset}, [], [], len(records)
    )
    events = [
        snapshot.build_started_event(header, now),
        *(decode_record(record["headers"], record["value"], topic, None) for record in records),
        snapshot.build_completed_event(header, now),
    ]
    path.write_bytes(snapshot.encode_events(events, compress=False))
    return path


@pytest.mark.slow
@parametrize_databases("postgresql", "mariadb")
def test_snapshot_load_resumes_and_skips_events_that_it_includes(local_service, handler, tmp_path):
    service = local_service
    payments = [build_record(service, "transaction.posted", f"p{n}", f"t{n}", 1) for n in range(4)]
    service.write_records(
        build_record(service, "customer.updated", "before-offset", "3", 1),
        payments[0],  # The group continues at the next offset.
        build_record(service, "customer.updated", "included", "1", 5),
        build_record(service, "customer.emailed", "custom", "1", 4),
        build_record(service, "customer.updated", "newer", "1", 6),
        build_record(service, "customer.updated", "other", "2", 3),
        payments[1],
    )
    states = [
        build_record(service, "customer.created", "state1", "1", 5, snapshotstate="true"),
        build_record(service, "customer.created", "state2", "2", 2, snapshotstate="true"),
    ]
    path = write_snapshot(service, tmp_path / "snapshot.jsonl", states + payments, offset=2)
    calls = []

    @handler("*")
    def record_with_faults(event):
        calls.append(event.id)
        if event.id == "p1" and calls.count("p1") == 1:
            wait_until(lambda: InboxSnapshot.objects.get().loaded_count == 3)
            raise SystemExit
        if event.id == "p3":
            raise DeadLetter("unknown account")
        record_event(event)

    with pytest.raises(SystemExit):
        run_local_consumer("--snapshot", path)
    with pytest.raises(CommandError, match="loaded only a part of its snapshot"):
        run_local_consumer()
    other_path = write_snapshot(service, tmp_path / "other.jsonl", [], snapshot_id="second")
    with pytest.raises(CommandError, match="started from another snapshot"):
        run_local_consumer("--snapshot", other_path)

    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    output = run_local_consumer("--snapshot", path)
    assert "has 6 events, of which 3 are loaded" in output
    assert service.effects == ["state1", "state2", "p0", "p1", "p2", "custom", "newer", "other"]
    [letter] = service.dead_letters
    assert (letter.id, letter.headers["x-lerian-dlq-source-partition"]) == ("p3", "-1")

    service.write_records(build_record(service, "customer.updated", "late-duplicate", "2", 2))
    assert "Handled 0, ignored 1 repeats" in run_local_consumer("--snapshot", path)


@pytest.mark.slow
def test_unusable_snapshot_is_refused_before_any_event_is_handled(local_service, handler, tmp_path):
    service, path = local_service, tmp_path / "snapshot.jsonl"
    handler("*")(record_event)
    records = [service.build_record("job.done", number) for number in range(3)]
    service.write_records(*records)

    def assert_refused(message):
        with pytest.raises(CommandError, match=message):
            run_local_consumer("--snapshot", path)

    assert_refused("can't be read")
    content = write_snapshot(service, path, records).read_bytes()
    for size in (len(content) // 2, content.rindex(b"\n", 0, -1) + 1):
        path.write_bytes(content[:size])
        assert_refused("is truncated")
    path.write_bytes(content.replace(service.ledger.source.encode(), b"crm"))
    assert_refused("a snapshot of crm, which is not in STREAMING_CONSUMER_APPS")
    write_snapshot(service, path, records, topic_id="B" * 22)
    assert_refused("was created again")
    admin = service.kafka.create_admin_client()
    for future in admin.delete_records([TopicPartition(service.ledger.topic, 0, 2)]).values():
        future.result()
    write_snapshot(service, path, records, offset=1)
    assert_refused("no longer has the first events")
    assert (service.effects, InboxSnapshot.objects.count()) == ([], 0)
    run_local_consumer()
    assert_refused("has already read")


@pytest.mark.slow
def test_from_time_runs_only_events_that_are_unhandled_and_current(local_service, handler):
    service = local_service
    handler("customer.deleted", "transaction.posted")(record_event)
    service.write_records(build_record(service, "customer.updated", "too-old", "3", 1))
    start_time = datetime.now(UTC).isoformat()
    service.write_records(
        build_record(service, "customer.updated", "superseded", "1", 2),
        build_record(service, "customer.updated", "current", "2", 3),
        build_record(service, "customer.deleted", "deleted", "1", 4),
        build_record(service, "transaction.posted", "posted", "t", 5),
    )
    run_local_consumer()
    handler("customer.updated")(record_event)
    assert "Handled 1, ignored 3 repeats" in run_local_consumer("--from-time", start_time)
    service.write_records(build_record(service, "transaction.posted", "unread", "u", 6))
    run_local_consumer("--from-time", "2999-01-01")
    assert service.effects == ["deleted", "posted", "current", "unread"]

    service.write_records(service.build_record("job.done", "running"))
    service.start_consumer()
    wait_until(lambda: service.calls)
    with pytest.raises(CommandError, match="while it has running consumers"):
        run_local_consumer("--from-time", start_time)
    with pytest.raises(CommandError, match="write it as 2027-01-31"):
        run_command("streaming_consume", "--from-time", "yesterday")


@pytest.mark.slow
def test_from_time_orders_events_without_sequence_by_offset(local_service, handler):
    service = local_service
    handler("customer.deleted")(record_event)
    service.write_records(
        service.build_record("customer.created", "superseded", subject="1"),
        service.build_record("customer.deleted", "deleted", subject="1"),
        service.build_record("customer.deleted", "deleted-first", subject="2"),
        service.build_record("customer.created", "created-again", subject="2"),
    )
    run_local_consumer()
    handler("customer.created")(record_event)
    run_local_consumer("--from-time", "1h")
    assert service.effects == ["deleted", "deleted-first", "created-again"]


@pytest.mark.slow
def test_documented_commands_give_late_consumer_the_whole_history(
    kafka, kafka_stream, handler, configure, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    configure(STREAMING_CONSUMER_GROUP=kafka_stream.source)
    configure(STREAMING_CONSUMER_APPS=kafka_stream.source)
    amounts = []
    handler("transaction.posted")(lambda event: amounts.append(event.transaction.amount))

    def post_transaction(amount):
        with transaction.atomic():
            create_transaction(amount=amount)
        assert flush()

    lines = "".join(read_code("new-consumer.md", "sh")).splitlines()
    write_command, *consume_commands = (shlex.split(line, comments=True)[2:] for line in lines)
    post_transaction(100)
    run_command(*write_command)
    admin = kafka.create_admin_client()
    for future in admin.delete_records([TopicPartition(kafka_stream.topic, 0, 1)]).values():
        future.result()
    post_transaction(20)
    for arguments in consume_commands:
        run_command(*arguments, "--idle-exit=0.1")
        assert amounts == [100, 20]
