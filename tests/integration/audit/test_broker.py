"""The audit beside a topic that is unreachable, has expired records or was recreated."""

import socket
import time
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from confluent_kafka import Consumer, Producer
from confluent_kafka.admin import AclOperation, NewPartitions
from django.core.management import CommandError
from django.db import transaction
from django.db.models import F

from midaz_streaming import flush, publish, tenant
from midaz_streaming.contract.serialization import generate_uuid7
from midaz_streaming.models import EventLogEntry, OutboxEvent
from testproject.ledger import services
from testproject.ledger.models import Holder, Transaction
from tests import wire
from tests.integration.audit.support import (
    copy_record,
    delete_records,
    disable_streaming,
    list_findings,
    list_ids,
    read_repair_records,
    recreate_topic,
    run_audit,
    write_by_sql,
)
from tests.support import create_transaction, parametrize_databases, run_command, summarize_event

pytestmark = pytest.mark.slow


def create_unpublished_transaction():
    with disable_streaming():
        return create_transaction()


def test_unreachable_broker_fails_repair_without_publishing(topic, configure):
    create_unpublished_transaction()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        configure(STREAMING_BROKERS=f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(CommandError, match="broker did not say where"):
            run_audit("--repair")
    assert not OutboxEvent.objects.exists()


def test_missing_topic_fails_audit(kafka_stream):
    create_unpublished_transaction()
    with pytest.raises(CommandError, match="does not exist"):
        run_audit("--repair")


def test_read_permission_on_topic_is_necessary_and_sufficient(topic, kafka, configure):
    row = create_unpublished_transaction()
    configure(**kafka.build_secure_settings("limited"))
    with pytest.raises(CommandError, match="Grant it Read"):
        run_audit("--repair")
    kafka.grant_permissions(topic.topic, AclOperation.WRITE)
    time.sleep(0.3)
    for arguments in (["streaming_audit", "--repair"], ["streaming_backfill", "--send"]):
        with pytest.raises(CommandError, match="Grant it Read"):
            run_command(*arguments)
    assert not OutboxEvent.objects.exists()
    kafka.grant_permissions(topic.topic, AclOperation.READ)
    time.sleep(0.3)
    assert list_findings("--repair") == {"missing": list_ids(row)}
    assert list_findings() == {}


def test_retention_and_added_partitions_leave_no_row_unknown(kafka, kafka_stream):
    kafka.create_topic(kafka_stream.topic, 2)
    approved = create_transaction("PENDING")
    Holder.objects.create()
    published = [services.post("@a", "@b", 100) for _ in range(5)]
    Transaction.objects.filter(pk=published[0].pk).update(status="CANCELED")
    Transaction.objects.filter(pk=published[1].pk).update(
        created_at=F("created_at") + timedelta(minutes=5)
    )
    assert flush()
    admin = kafka.create_admin_client()
    admin.create_partitions([NewPartitions(kafka_stream.topic, 4)])[kafka_stream.topic].result()
    for partition in (0, 1):
        delete_records(kafka, kafka_stream, partition)
    assert list_findings("--repair") == {}
    backfill = "streaming_backfill", "--before", "2100-01-01", "--include-updated", "--send"
    assert "Sent 0." in run_command(*backfill)

    write_by_sql(approved, status="APPROVED")
    write_by_sql(published[0], status="APPROVED")
    assert list_findings("--repair") == {
        "missing": list_ids(approved),
        "stale": list_ids(published[0]),
    }
    assert sorted(record.summary for record in kafka_stream.read()) == [
        summarize_event("committed", published[0]),
        summarize_event("posted", approved),
    ]


@parametrize_databases("postgresql", "mariadb", "sqlite")
def test_repair_sends_lost_events_under_their_original_ids(kafka_stream, kafka):
    with tenant("acme"):
        canceled, reverted, altered = (services.post("@a", "@b", 5) for _ in range(3))
        services.revert(reverted.pk)
        Transaction.objects.filter(pk=canceled.pk).update(status="CANCELED")
        unchanged, renamed, deleted = (Holder.objects.create(crm_id="old") for _ in range(3))
        Holder.objects.filter(pk=renamed.pk).update(crm_id="new")
        Holder.objects.filter(pk=deleted.pk).delete()
    assert flush()
    originals = {record.summary: record for record in kafka_stream.read()}
    recreate_topic(kafka, kafka_stream)
    write_by_sql(altered, amount=6)
    assert "Sent 0." in run_command("streaming_backfill", "--send", "--tenant", "acme")

    reversal = Transaction.objects.get(parent_transaction=reverted)
    assert list_findings("--repair") == {
        "altered": list_ids(altered),
        "lost": list_ids(canceled, reverted, reversal, unchanged, renamed, deleted),
    }
    records = read_repair_records(kafka_stream)
    summaries = [record.summary for record in records]
    superseded = {summarize_event("created", renamed), summarize_event("created", deleted)}
    assert sorted(summaries) == sorted(
        originals.keys() - superseded - {summarize_event("posted", altered)}
    )
    for record in records:
        original = originals[record.summary]
        assert record.headers == original.headers | {"ce-repaired": "true"}
        assert record.key == b"acme"
        assert record.data.get("status", {}).get("code") == original.data.get("status", {}).get(
            "code"
        )
        assert record.data.get("operations") == original.data.get("operations")
    for earlier, later in (
        (summarize_event("posted", canceled), summarize_event("canceled", canceled)),
        (summarize_event("posted", reverted), summarize_event("reverted", reversal)),
    ):
        assert summaries.index(earlier) < summaries.index(later)
    assert list_findings("--repair") == {"altered": list_ids(altered)}
    assert len(kafka_stream.read()) == len(records)


def test_superseded_event_is_not_lost_when_its_row_regains_its_values(topic, kafka):
    holder = Holder.objects.create(crm_id="first")
    Holder.objects.update(crm_id="second")
    assert flush()
    recreate_topic(kafka, topic)
    assert list_findings("--repair") == {"lost": list_ids(topic.first, holder)}
    Holder.objects.update(crm_id="first")
    assert list_findings() == {}


def test_recreated_topic_lacks_only_events_within_its_retention(topic, kafka):
    EventLogEntry.objects.update(logged_at=F("logged_at") - 8 * 86_400_000)
    recent = services.post("@a", "@b", 5)
    publish("order.placed", {}, subject="order-1")
    recreate_topic(kafka, topic)
    report = run_audit("--repair")
    assert sorted(row["id"] for row in report["ids"]["lost"]) == [str(recent.pk), "order-1"]
    assert (report["published"], report["unrepairable"]) == (1, 1)


def test_markers_and_foreign_records_hide_no_finding(topic):
    producer = Producer({"bootstrap.servers": topic.address, "transactional.id": topic.source})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(**copy_record(topic, topic.read()[0], id=None))
    producer.produce(topic.topic, b"\xff", headers=[("ce-id", b"\xff"), ("ce-subject", None)])
    producer.commit_transaction(30)
    rows = [create_unpublished_transaction() for _ in range(5)]
    report = run_audit()
    assert sorted(row["id"] for row in report["ids"]["missing"]) == list_ids(*rows)
    assert (report["counts"]["unknown"], report["foreign"]["records"]) == (0, 2)


def test_fetch_wait_is_the_clients_default_and_can_be_overridden(topic, configure, monkeypatch):
    wait_times = []

    def create_consumer(options):
        wait_times.append(options.get("fetch.wait.max.ms"))
        return Consumer(options)

    monkeypatch.setattr("midaz_streaming.kafka.reader.Consumer", create_consumer)
    assert list_findings() == {}
    configure(STREAMING_KAFKA_OPTIONS={"fetch.wait.max.ms": 5000})
    started = time.monotonic()
    assert list_findings() == {}
    assert time.monotonic() - started < 5
    assert set(wait_times) == {None, 5000}


def test_partition_that_cannot_be_read_to_its_end_fails_repair(topic, configure):
    create_unpublished_transaction()
    for _ in range(3):
        create_transaction(metadata={"noise": [hash(str(number)) for number in range(20_000)]})
    assert flush()
    # This client can query the end offset, but not receive a fetch of that size.
    limits = {"message.max.bytes": 1000, "fetch.max.bytes": 1000, "receive.message.max.bytes": 2000}
    configure(STREAMING_KAFKA_OPTIONS=limits)
    with pytest.raises(CommandError, match="can't be read"):
        run_audit("--repair")
    assert not OutboxEvent.objects.exists()


@parametrize_databases("postgresql", "mariadb")
def test_since_reads_only_its_window(kafka, kafka_stream):
    with transaction.atomic():
        old, touched, settled = create_transaction(), create_transaction(), create_transaction()
    assert flush()
    records, then = kafka_stream.read(), datetime.now(UTC) - timedelta(days=3)
    recreate_topic(kafka, kafka_stream)
    EventLogEntry.objects.all().delete()
    with disable_streaming():
        create_transaction()
        Transaction.objects.update(created_at=then, updated_at=then)
    history = [
        copy_record(kafka_stream, record, id=generate_uuid7(then, uuid4().bytes[:10]))
        | {"timestamp": int(then.timestamp() * 1000)}
        for record in records
    ]
    wire.write_records(kafka_stream.address, history * 100)
    assert run_audit()["imported"] == 3

    write_by_sql(old, amount=2)
    touched.save(update_fields=["updated_at"])
    Transaction.objects.filter(pk=settled.pk).update(status="CANCELED")
    write_by_sql(settled, status="APPROVED")
    row = create_unpublished_transaction()
    report = run_audit("--since", " 2D ")
    assert (report["rows"], report["events"]) == (3, 1)
    assert list_findings("--since", "2d", "--repair") == {
        "missing": list_ids(row),
        "stale": list_ids(settled),
    }
    assert sorted(record.summary for record in read_repair_records(kafka_stream)) == sorted(
        [summarize_event("posted", row), summarize_event("committed", settled)]
    )
    assert list_findings()["altered"] == list_ids(old)


def test_renamed_source_publishes_no_change_again(topic, configure):
    configure(STREAMING_CLOUDEVENTS_SOURCE=f"{topic.source}-renamed")
    services.post("@a", "@b", 5)
    assert list_findings("--repair") == {}
    assert "Sent 0." in run_command("streaming_backfill", "--send")
