"""Publishing to Apache Kafka."""

import base64
import ctypes
import gc
import json
import logging
import os
import re
import signal
import subprocess
import time
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import psutil
import pytest
from cloudevents.core.bindings.kafka import KafkaMessage, from_binary_event
from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from django.db import transaction

from midaz_streaming import flush, publish, tenant
from midaz_streaming.backends.kafka_topic import hash_partition_key
from midaz_streaming.models import EventLogEntry, OutboxEvent
from midaz_streaming.outbox import process
from testproject.ledger import services
from testproject.ledger.models import Transaction
from tests import wire
from tests.conftest import require_programs
from tests.integration.outbox.support import commit_transaction
from tests.servers import find_free_port, wait_until
from tests.servers.base import find_program
from tests.support import (
    build_transaction,
    on_all_databases,
    parametrize_databases,
    run_command,
    summarize_event,
)

pytestmark = pytest.mark.slow
outbox = OutboxEvent.objects
UNREACHABLE_BROKER = {
    "STREAMING_BROKERS": f"127.0.0.1:{find_free_port()}",
    "STREAMING_CLOSE_TIMEOUT_S": 1,
}


@on_all_databases
def test_lifecycle_events_arrive_with_headers_and_payloads(kafka_stream):
    started = datetime.now(UTC)
    posted = services.post("@a", "@b", Decimal("150.50"))
    reversal = services.revert(posted.pk)
    committed = services.commit(services.hold("@a", "@b", Decimal(80)).pk)
    canceled = services.cancel(services.hold("@a", "@b", Decimal(30)).pk)
    assert flush()
    records = {record.summary: record for record in kafka_stream.read()}
    expected = {
        summarize_event("posted", posted): ("APPROVED", "150.5", ["DEBIT", "CREDIT"]),
        summarize_event("reverted", reversal): ("APPROVED", "150.5", ["DEBIT", "CREDIT"]),
        summarize_event("committed", committed): (
            "APPROVED",
            "80",
            ["ON_HOLD", "RELEASE", "DEBIT", "CREDIT"],
        ),
        summarize_event("canceled", canceled): ("CANCELED", "30", ["ON_HOLD", "RELEASE"]),
    }
    assert (records.keys(), len(kafka_stream.read()), outbox.count()) == (expected.keys(), 4, 0)
    for (name, subject), (code, amount, kinds) in expected.items():
        record = records[name, subject]
        assert re.fullmatch(r"[0-9]{19}", record.headers.pop("ce-sequence"))
        assert UUID(record.headers.pop("ce-id")).version == 7
        assert re.fullmatch(r".{19}(\.\d*[1-9])?Z", stamp := record.headers.pop("ce-time"))
        assert started <= datetime.fromisoformat(stamp) <= datetime.now(UTC)
        assert record.headers == {
            "ce-specversion": "1.0",
            "ce-source": kafka_stream.source,
            "ce-type": f"studio.lerian.{kafka_stream.source}.transaction.{name}",
            "ce-schemaversion": "1.0.0",
            "ce-resourcetype": "transaction",
            "ce-eventtype": name,
            "ce-subject": subject,
            "ce-datacontenttype": "application/json",
            "ce-tenantid": "default",
        }
        data = record.data
        assert (record.key, data["id"], data["status"], data["amount"]) == (
            b"default",
            subject,
            {"code": code, "description": code},
            amount,
        )
        assert [item["type"] for item in data["operations"]] == kinds
        assert data.get("parentTransactionId") == (str(posted.pk) if name == "reverted" else None)


def test_topics_are_created_and_partitioned_like_java_client(
    kafka_stream, kafka, configure, tmp_path
):
    configure(STREAMING_TOPIC_PARTITIONS=12)
    tenants = [f"tenant-{'é' * (number % 4)}{number}" for number in range(100)]
    for name in tenants:
        publish("order.placed", {}, tenant_id=name)
    assert flush()
    assert (
        len(
            kafka.create_admin_client()
            .list_topics(timeout=10)
            .topics[f"{kafka_stream.topic}.dlq"]
            .partitions
        )
        == 12
    )
    (tmp_path / "Keys.java").write_text(
        "import org.apache.kafka.common.utils.Utils;"
        " class Keys { public static void main(String[] keys) {"
        " for (String key : keys) System.out.println("
        "Utils.toPositive(Utils.murmur2(java.util.HexFormat.of().parseHex(key))) % 12); } }"
    )
    with require_programs():
        find_program("javac", "a JDK, such as default-jdk-headless")
    java_partitions = subprocess.check_output(
        kafka.build_java_command(tmp_path / "Keys.java", *(name.encode().hex() for name in tenants))
    )
    assert {record.key.decode(): record.partition for record in kafka_stream.read()} == dict(
        zip(tenants, map(int, java_partitions.split()), strict=True)
    )
    predicted_partitions = [hash_partition_key(name) % 12 for name in tenants]
    assert predicted_partitions == list(map(int, java_partitions.split()))
    assert {
        (str(entry.event_id), entry.partition, entry.offset)
        for entry in EventLogEntry.objects.all()
    } == {(record.id, record.partition, record.offset) for record in kafka_stream.read()}


def test_without_provisioning_events_wait_for_the_topic(kafka_stream, kafka, configure):
    configure(STREAMING_TOPIC_AUTO_PROVISION=False)
    commit_transaction()
    assert not flush(1.5)
    assert kafka_stream.topic not in kafka.create_admin_client().list_topics(timeout=10).topics
    kafka.create_topic(kafka_stream.topic)
    assert len(kafka_stream.wait_for(1)) == 1


def test_cloudevents_binding_reads_standard_headers(kafka_stream, configure):
    configure(STREAMING_STANDARD_HEADERS=True)
    row = commit_transaction()
    [record] = kafka_stream.wait_for(1)
    event = from_binary_event(
        KafkaMessage(
            {name: value.encode() for name, value in record.headers.items()},
            record.key,
            record.value,
        )
    )
    assert (event.get_id(), event.get_subject(), event.get_extension("tenantid")) == (
        record.id,
        str(row.pk),
        "default",
    )
    assert event.get_data() == record.data
    assert event.get_extension("sequence") == record.headers["ce-sequence"]


def test_events_wait_until_scram_password_is_corrected(kafka_stream, kafka, configure, caplog):
    configure(
        **kafka.build_secure_settings() | {"STREAMING_SASL_PASSWORD": "hunter2"},
        STREAMING_RECORD_DELIVERY_TIMEOUT_S=1,
    )
    row = commit_transaction()
    wait_until(lambda: outbox.get().attempts >= 2)
    assert "Authentication failed" in caplog.text
    assert "hunter2" not in caplog.text + outbox.get().last_error
    assert (outbox.get().reason, kafka_stream.read()) == ("", [])
    configure(**kafka.build_secure_settings(), STREAMING_RECORD_DELIVERY_TIMEOUT_S=30)
    other = commit_transaction()
    assert {record.summary for record in kafka_stream.wait_for(2)} == {
        summarize_event("posted", row),
        summarize_event("posted", other),
    }


def test_oauth_token_is_refreshed_while_idle(kafka_stream, kafka, configure, caplog):
    tokens = []

    def create_token(_):
        parts = (
            {"alg": "none"},
            {"sub": "ledger", "iat": int(time.time()) - 1, "exp": time.time() + 5},
        )
        tokens.append(
            "".join(
                base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "."
                for part in parts
            )
        )
        return tokens[-1], parts[1]["exp"]

    caplog.set_level(logging.DEBUG, "midaz_streaming")
    options = {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": create_token}
    configure(
        STREAMING_BROKERS=kafka.oauth_address,
        STREAMING_SASL_ALLOW_PLAINTEXT=True,
        STREAMING_KAFKA_OPTIONS=options,
    )
    commit_transaction()
    kafka_stream.wait_for(1)
    time.sleep(15)
    commit_transaction()
    assert len(kafka_stream.wait_for(2, 10)) == 2
    assert len(tokens) > 3
    assert not any(item in caplog.text for item in tokens)


def test_refused_batch_parks_only_oversized_event(kafka_stream, kafka):
    kafka.create_topic(kafka_stream.topic, config={"max.message.bytes": "5000"})
    with transaction.atomic():
        for number, subject in enumerate("aaabcd"):
            publish(
                "order.placed",
                {"n": number, "pad": os.urandom(1000 if number else 9000).hex()},
                subject=subject,
            )
    assert flush()
    assert sorted(record.data["n"] for record in kafka_stream.read()) == [3, 4, 5]
    assert list(outbox.order_by("id").values_list("reason", flat=True)) == ["refused", "", ""]
    raised = ConfigEntry("max.message.bytes", "50000", incremental_operation=AlterConfigOpType.SET)
    admin = kafka.create_admin_client()
    [change] = admin.incremental_alter_configs(
        [ConfigResource("topic", kafka_stream.topic, incremental_configs=[raised])]
    ).values()
    change.result()
    time.sleep(0.5)
    run_command("streaming_requeue")
    assert [record.data["n"] for record in kafka_stream.read()][3:] == [0, 1, 2]


def test_payload_of_maximum_size_is_delivered(kafka_stream):
    publish("order.placed", {"a": "x" * (1_048_576 - 8)})
    assert [len(record.value) for record in kafka_stream.wait_for(1)] == [1_048_576]


@pytest.mark.parametrize("stored", [True, False])
def test_fatal_error_replaces_producer_without_loss(kafka_stream, configure, monkeypatch, stored):
    producers = []

    class FailingProducer(Producer):
        """librdkafka offers no way to cause one, so the first producer simulates it."""

        def __init__(self, options):
            super().__init__(
                options
                | (
                    {}
                    if producers
                    else {"bootstrap.servers": UNREACHABLE_BROKER["STREAMING_BROKERS"]}
                )
            )
            producers.append(self)

        def poll(self, timeout):
            if self is producers[0] and len(self) >= 5 and not hasattr(self, "raised"):
                self.raised = True
                raise KafkaException(KafkaError(KafkaError._FATAL))
            return super().poll(timeout)

    monkeypatch.setattr("midaz_streaming.backends.kafka.Producer", FailingProducer)
    configure(STREAMING_OUTBOX=stored)
    rows = [commit_transaction() for _ in range(10)]
    assert flush()
    assert sorted(record.summary for record in kafka_stream.read()) == sorted(
        summarize_event("posted", row) for row in rows
    )
    assert len(producers) == 2


@pytest.mark.parametrize("stored", [True, False])
def test_commit_larger_than_producer_queue_is_delivered(kafka_stream, configure, stored):
    configure(STREAMING_MAX_BUFFERED_RECORDS=50, STREAMING_OUTBOX=stored)
    Transaction.objects.bulk_create([build_transaction() for _ in range(600)])
    assert flush()
    assert len(kafka_stream.read()) == len({record.id for record in kafka_stream.read()}) == 600


def test_success_without_offset_is_sent_again(kafka_stream, monkeypatch):
    """librdkafka reports one for a batch that failed on a new leader, if the next was stored."""
    swallowed = []

    class OffsetlessProducer(Producer):
        def produce(self, *arguments, on_delivery, **options):
            if swallowed:
                return super().produce(*arguments, on_delivery=on_delivery, **options)
            swallowed.append(arguments)
            return on_delivery(None, SimpleNamespace(offset=lambda: None))

    monkeypatch.setattr("midaz_streaming.backends.kafka.Producer", OffsetlessProducer)
    rows = [commit_transaction() for _ in range(3)]
    assert flush()
    assert swallowed
    assert sorted(record.summary[1] for record in kafka_stream.read()) == sorted(
        str(row.pk) for row in rows
    )


def test_without_acknowledgements_each_event_is_sent_once(kafka_stream, kafka, configure):
    configure(STREAMING_REQUIRED_ACKS="none")
    kafka.create_topic(kafka_stream.topic)
    commit_transaction()
    assert flush(10)
    assert len(kafka_stream.wait_for(1)) == 1


def measure_memory():
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps freed pages, tens of megabytes at a time.
    return psutil.Process().memory_info().rss


def test_long_outage_uses_bounded_memory_and_loses_nothing(kafka_stream, kafka, configure):
    configure(STREAMING_RECORD_DELIVERY_TIMEOUT_S=2, STREAMING_RECORD_RETRIES=1)
    commit_transaction()
    assert flush()
    kafka.stop()
    try:
        sizes = []
        for _ in range(10):
            with transaction.atomic():  # Otherwise the events are drafts that wait for operations.
                Transaction.objects.bulk_create(
                    [build_transaction(metadata={"pad": "x" * 20_000}) for _ in range(500)]
                )
            time.sleep(0.8)
            sizes.append(measure_memory())
        # The rounds between wrote 40 MB or more. One sample may catch a batch being read.
        assert min(sizes[-3:]) - min(sizes[3:]) < 15 << 20
        assert (outbox.count(), outbox.filter(available_at=None).count()) == (5000, 0)
        ids = set(outbox.values_list("event_id", flat=True))
    finally:
        kafka.start()
    wait_until(lambda: outbox.count() < 5000, 10)
    wait_until(lambda: not outbox.exists())
    assert {record.id for record in kafka_stream.read()[1:]} == ids


def test_exit_waits_no_longer_than_the_close_timeout(processes, stream):
    processes.start_script(
        "Transaction.objects.create(status='APPROVED', amount=1)", **UNREACHABLE_BROKER
    ).wait_for_exit(seconds=8)
    assert "Nothing is left to send" in processes.start_command(
        "streaming_relay", "--once"
    ).wait_for_exit(seconds=9)
    assert len(stream.read()) == 1


@parametrize_databases("postgresql", "sqlite", "mariadb")
def test_kill_at_any_statement_keeps_row_and_event_atomic(processes, stream):
    script = """
        import os
        from django.db import connection
        steps = iter(range(int(os.environ["STEPS"])))

        def add_kill_points(action):
            def call_with_kill_points(*arguments):
                next(steps, None) is None and os.kill(os.getpid(), 9)
                result = action(*arguments)
                next(steps, None) is None and os.kill(os.getpid(), 9)
                return result
            return call_with_kill_points

        connection.execute_wrappers.append(add_kill_points(lambda execute, *rest: execute(*rest)))
        connection._commit = add_kill_points(connection._commit)
        Transaction.objects.create(status="APPROVED", amount=1)
        print("Saved")
        os.kill(os.getpid(), 9)
    """
    steps = 0
    while "Saved" not in processes.start_script(script, STEPS=steps).wait_for_exit(-signal.SIGKILL):
        steps += 1
    killed_at = time.monotonic()
    processes.start_command("streaming_relay", "--once").wait_for_exit()
    assert time.monotonic() - killed_at < 15
    assert 0 < Transaction.objects.count() < steps
    assert sorted(record.summary for record in wire.deduplicate_records(stream.read())) == sorted(
        summarize_event("posted", row) for row in Transaction.objects.all()
    )


@parametrize_databases("postgresql", "pgbouncer", "mariadb")
@pytest.mark.parametrize(
    "signal_number", [signal.SIGSTOP, signal.SIGKILL], ids=["paused", "killed"]
)
def test_three_relays_keep_order_when_one_fails(processes, stream, kafka, configure, signal_number):
    kafka.create_topic(stream.topic, 4)
    configure(**stream.settings | UNREACHABLE_BROKER)
    with transaction.atomic():
        for number in range(10_000):
            with tenant(number % 200):
                publish("order.placed", {"n": number // 200}, subject=number % 200)
    process.close_relays(0.2)
    kafka.pause()  # So that each relay is holding a batch when the signal arrives.
    try:
        relays = [processes.start_command("streaming_relay") for _ in range(3)]
        wait_until(lambda: all("Relaying" in item.output for item in relays))
        time.sleep(1)
        relays[0].send_signal(signal_number)
    finally:
        kafka.resume()
    time.sleep(2)
    relays[0].send_signal(signal.SIGCONT)
    wait_until(lambda: not outbox.exists(), 60)
    for relay in relays[signal_number == signal.SIGKILL :]:
        relay.stop()
    records, numbers_by_subject = stream.read(), {}
    for record in wire.deduplicate_records(records):
        numbers_by_subject.setdefault(record.summary[1], []).append(record.data["n"])
    assert signal_number == signal.SIGKILL or len(records) == 10_000
    assert list(numbers_by_subject.values()) == [list(range(50))] * 200
