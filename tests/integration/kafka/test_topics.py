"""The settings of the topics that the app creates, and status's checks of existing ones."""

import socket
from base64 import b85encode
from random import Random

import pytest
from confluent_kafka.admin import AclOperation

from midaz_streaming import flush, publish
from midaz_streaming.kafka import topics
from midaz_streaming.ops.status import build_status_report
from tests.integration.outbox.support import get_order_numbers, outbox, publish_orders
from tests.manual import read_code
from tests.servers import wait_until
from tests.servers.mock_kafka import MockKafka

pytestmark = pytest.mark.slow


def describe_topic(server, topic):
    """Return the topic's replica count and settings."""
    partitions = wait_until(lambda: server.describe_partitions(topic))
    return len(partitions[0].replicas), server.read_topic_config(topic)


def generate_text(length):
    """Return JSON-safe text that lz4 can't compress."""
    return b85encode(Random(0).randbytes(length)).decode()[:length]


def test_three_brokers_give_three_replicas_and_two_in_sync(kafka_stream, kafka_cluster, configure):
    configure(STREAMING_BROKERS=kafka_cluster.address)
    publish_orders([0])
    assert flush(30)
    for topic in (kafka_stream.topic, f"{kafka_stream.topic}.dlq"):
        replica_count, config = describe_topic(kafka_cluster, topic)
        assert (replica_count, config["min.insync.replicas"]) == (3, "2")
        assert config["cleanup.policy"] == "delete"
    report = build_status_report()
    assert (report["problems"], report["warnings"]) == ([], [])


def test_explicit_replication_factor_wins_with_warning(kafka_stream, kafka_cluster, configure):
    configure(STREAMING_BROKERS=kafka_cluster.address, STREAMING_TOPIC_REPLICATION_FACTOR=2)
    publish_orders([0])
    assert flush(30)
    replica_count, config = describe_topic(kafka_cluster, kafka_stream.topic)
    assert (replica_count, config["min.insync.replicas"]) == (2, "1")
    report = build_status_report()
    assert report["ok"] and "two replicas" in report["warnings"][0]


@pytest.mark.parametrize(
    ("replicas", "expected_remedy"), [(1, "to 3 replicas"), (3, "min.insync.replicas to 2")]
)
def test_status_flags_topic_that_one_disk_can_lose(
    kafka_stream, kafka_cluster, configure, replicas, expected_remedy
):
    kafka_cluster.create_topic(kafka_stream.topic, replicas=replicas)
    configure(STREAMING_BROKERS=kafka_cluster.address)
    report = build_status_report()
    [problem], [warning] = report["problems"], report["warnings"]
    assert "one disk" in problem["problem"] and expected_remedy in problem["remedy"]
    assert "max.message.bytes to 1114112" in warning


@pytest.mark.parametrize(
    "config",
    [{"retention.ms": "86400000"}, {"retention.bytes": "1000000"}, {"cleanup.policy": "compact"}],
    ids=lambda config: next(iter(config)),
)
def test_status_warns_when_dead_letters_expire(kafka_stream, kafka, config):
    kafka.create_topic(f"{kafka_stream.topic}.dlq", config={"retention.ms": "-1"} | config)
    [warning] = [text for text in build_status_report()["warnings"] if "dead letters" in text]
    assert f"Set the topic's {next(iter(config))} to" in warning


def test_single_broker_topic_takes_largest_incompressible_payload(kafka_stream, kafka):
    publish("order.placed", {"text": generate_text(1_048_576 - 20)})
    assert flush(30)
    [record] = kafka_stream.read()
    assert len(record.data["text"]) == 1_048_556
    replica_count, config = describe_topic(kafka, kafka_stream.topic)
    assert (replica_count, config["min.insync.replicas"]) == (1, "1")


def test_rejected_topic_setting_is_omitted_and_others_are_kept(kafka_stream, kafka, monkeypatch):
    build_topic_config = topics.build_topic_config
    monkeypatch.setattr(
        topics,
        "build_topic_config",
        lambda *arguments: build_topic_config(*arguments) | {"min.insync.replicas": "0"},
    )
    publish_orders([0])
    assert flush(30)
    _, config = describe_topic(kafka, f"{kafka_stream.topic}.dlq")
    assert (config["min.insync.replicas"], config["retention.ms"]) == ("1", "-1")
    assert config["max.message.bytes"] == "1114112"


def test_documented_event_hubs_settings_park_only_oversized_event(kafka_stream, kafka, configure):
    *_, code = read_code("brokers.md")
    settings = {}
    exec(code, {}, settings)
    configure(**settings)
    kafka.create_topic(kafka_stream.topic)
    publish("order.placed", {"text": generate_text(1_040_000)})
    publish_orders([1])
    assert flush(30)
    assert (get_order_numbers(kafka_stream.read()), outbox.get().reason) == ([1], "refused")
    [problem] = build_status_report()["problems"]
    assert "message.max.bytes" in problem["remedy"]


def test_topic_is_created_once_create_acl_is_granted(kafka_stream, kafka, configure, caplog):
    kafka.grant_permissions(kafka_stream.topic, AclOperation.WRITE)
    configure(**kafka.build_secure_settings("limited"))
    publish_orders(range(3), subject=lambda _: "one")
    wait_until(lambda: "TOPIC_AUTHORIZATION_FAILED" in caplog.text)
    kafka.grant_permissions(kafka_stream.topic, AclOperation.CREATE)
    wait_until(lambda: not outbox.exists(), 60)
    assert get_order_numbers(kafka_stream.read()) == [0, 1, 2]


def test_deleted_topic_is_created_again(kafka_stream, kafka):
    publish_orders([0])
    assert flush()
    admin = kafka.create_admin_client()
    admin.delete_topics([kafka_stream.topic])[kafka_stream.topic].result()
    wait_until(lambda: not kafka.describe_partitions(kafka_stream.topic))
    publish_orders(range(1, 4), subject=lambda _: "one")
    wait_until(lambda: not outbox.exists(), 60)
    assert get_order_numbers(kafka_stream.read()) == [1, 2, 3]


@pytest.mark.parametrize("is_unresponsive", [False, True])
def test_process_exits_with_admin_request_outstanding(processes, is_unresponsive):
    # The mock never answers an admin request, and neither does a socket that nobody reads.
    with MockKafka() as mock, socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}" if is_unresponsive else mock.address
        process = processes.start_script(
            "services.post('@a', '@b', 1); print(flush(4))",
            STREAMING_BROKERS=address,
            STREAMING_CLOSE_TIMEOUT_S=1,
        )
        assert str(not is_unresponsive) in process.wait_for_exit(seconds=30)
