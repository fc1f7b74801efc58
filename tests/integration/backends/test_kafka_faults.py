"""Publishing to a topic that is compacted, grows or partly fails."""

import time
from collections import defaultdict
from itertools import count

import pytest
from confluent_kafka import KafkaError, Producer
from confluent_kafka.admin import NewPartitions
from django.db import transaction

from midaz_streaming import flush, publish, tenant
from midaz_streaming.backends.kafka_topic import hash_partition_key
from midaz_streaming.models import EventLogEntry
from midaz_streaming.outbox.delivery_errors import get_delivery_error
from tests import wire
from tests.conftest import Stream
from tests.integration.outbox.support import get_order_numbers, outbox, publish_orders
from tests.servers import wait_until
from tests.servers.mock_kafka import INIT_PRODUCER_ID, MockKafka

pytestmark = pytest.mark.slow


def find_tenant(partition, partition_count):
    names = (f"tenant-{number}" for number in count())
    return next(name for name in names if hash_partition_key(name) % partition_count == partition)


def wait_for_error(topic, text):
    def has_error():
        failure = get_delivery_error("default", topic)
        return failure and text in failure.message

    wait_until(has_error, 15)


def test_events_wait_while_topic_is_compacted(kafka_stream, kafka):
    kafka.create_topic(kafka_stream.topic, config={"cleanup.policy": "compact"})
    publish_orders(range(52), subject=lambda number: number % 3)
    wait_for_error(kafka_stream.topic, "cleanup.policy=compact")
    assert (kafka_stream.read(), outbox.filter(reason="").count()) == ([], 52)
    kafka.alter_topic_config(kafka_stream.topic, {"cleanup.policy": "delete"})
    assert flush()
    assert sorted(get_order_numbers(kafka_stream.read())) == list(range(52))


def test_ordering_key_stays_on_its_partition_when_topic_grows(kafka_stream, kafka, processes):
    tenants = [find_tenant(partition, 4) for partition in range(4)]

    def publish_round(prefix, number):
        for name in tenants:
            publish("order.placed", {"n": number}, subject=prefix + name, tenant_id=name)
        assert flush()

    kafka.create_topic(kafka_stream.topic, 1)
    publish_round("old ", 0)
    admin = kafka.create_admin_client()
    admin.create_partitions([NewPartitions(kafka_stream.topic, 4)])[kafka_stream.topic].result()
    wait_until(lambda: len(kafka.describe_partitions(kafka_stream.topic)) == 4)
    # Only the new process knows of four partitions.
    processes.start_script(f"""
        for name in {tenants}:
            publish("order.placed", {{"n": 1}}, subject="old " + name, tenant_id=name)
            publish("order.placed", {{"n": 1}}, subject="new " + name, tenant_id=name)
        assert flush()
    """).wait_for_exit()
    publish_round("new ", 2)
    positions = defaultdict(list)
    for record in kafka_stream.read():
        positions[record.headers["ce-subject"]].append((record.partition, record.data["n"]))
    assert positions == {f"old {name}": [(0, 0), (0, 1)] for name in tenants} | {
        f"new {name}": [(partition, 1), (partition, 2)] for partition, name in enumerate(tenants)
    }


def test_event_is_delivered_when_partition_of_its_key_no_longer_exists(kafka_stream, kafka):
    kafka.create_topic(kafka_stream.topic, 1)
    publish_orders([0], subject=lambda _: "one")
    assert flush()
    EventLogEntry.objects.update(partition=7)
    publish_orders([1], subject=lambda _: "one")
    assert flush(10)
    assert get_order_numbers(kafka_stream.read()) == [0, 1]


@pytest.mark.parametrize(
    ("replica_count", "expected_error"), [(1, "LEADER_NOT_AVAILABLE"), (2, "NOT_ENOUGH_REPLICAS")]
)
def test_failing_partition_delays_no_other(
    database, kafka_cluster, configure, replica_count, expected_error
):
    stream = Stream(kafka_cluster)
    config = {"min.insync.replicas": str(replica_count)}
    kafka_cluster.create_topic(stream.topic, 3, config, replicas=replica_count)
    configure(**stream.settings)
    publish_orders([0])
    assert flush()
    partitions = kafka_cluster.describe_partitions(stream.topic)
    broker_id = kafka_cluster.kill_leader(stream.topic, 0)
    try:
        healthy = next(index for index in range(3) if broker_id not in partitions[index].replicas)
        wait_until(lambda: kafka_cluster.describe_partitions(stream.topic)[0].leader != broker_id)
        with tenant(find_tenant(0, 3)):
            publish_orders(range(1, 5001))
        wait_for_error(stream.topic, expected_error)
        wait_until(lambda: outbox.filter(attempts=0).count() <= 1)
        delays = []
        for event_count in (1, 150, 1, 150, 1):  # The poller sends the larger commits.
            expected_count = EventLogEntry.objects.count() + event_count
            with tenant(find_tenant(healthy, 3)), transaction.atomic():
                publish_orders(range(event_count))
            started_at = time.monotonic()
            wait_until(lambda: EventLogEntry.objects.count() == expected_count)  # noqa: B023
            delays.append(time.monotonic() - started_at)
            time.sleep(0.5)
        assert max(delays) < 1
    finally:
        kafka_cluster.start_broker(broker_id)
    assert flush(60)
    assert len(wire.deduplicate_records(stream.read())) == 1 + 5000 + 303


def test_refused_producer_id_is_retried_with_backoff_and_logged_once(
    sent, configure, monkeypatch, caplog
):
    producers = []

    def create_producer(options):
        producers.append(options)
        return Producer(options)

    monkeypatch.setattr("midaz_streaming.backends.kafka.Producer", create_producer)
    with MockKafka() as broker:
        broker.fail_requests(INIT_PRODUCER_ID, KafkaError.CLUSTER_AUTHORIZATION_FAILED)
        configure(STREAMING_BACKEND="kafka", STREAMING_BROKERS=broker.address)
        publish_orders([0])
        wait_for_error("lerian.streaming.ledger", "CLUSTER_AUTHORIZATION_FAILED")
        wait_until(outbox.filter(attempts__gte=4).exists)
        assert "CLUSTER_AUTHORIZATION_FAILED" in outbox.get().last_error
        assert len(producers) <= 5
        assert len(caplog.records) == 1, caplog.text
        broker.clear_errors(INIT_PRODUCER_ID)
        assert flush(15)
