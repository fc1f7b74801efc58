"""Status, the admin and the health view give one cause and remedy for each delivery failure."""

import re
import socket
from html import unescape
from time import monotonic, sleep

import pytest
from confluent_kafka import KafkaError
from confluent_kafka.admin import AclOperation

from midaz_streaming import publish
from midaz_streaming.models import DeliveryError, OutboxEvent
from midaz_streaming.ops.status import build_status_report
from tests.browser import create_staff_user
from tests.servers import mock_kafka, wait_until

pytestmark = pytest.mark.slow

NO_SASL = dict.fromkeys(
    ["STREAMING_SASL_MECHANISM", "STREAMING_SASL_USERNAME", "STREAMING_SASL_PASSWORD"], ""
)


@pytest.fixture
def assert_diagnosis(database, client):
    """Publish an event, and check what all three report within ten seconds."""
    client.force_login(create_staff_user("view_outboxevent"))

    def check(expected_cause, expected_remedy):
        publish("order.placed", {})
        deadline = monotonic() + 10
        while expected_cause not in (health := client.get("/health/streaming")).text:
            assert monotonic() < deadline, list(DeliveryError.objects.values())
            sleep(0.2)
        [problem] = health.json()["problems"]
        assert expected_remedy in problem["remedy"]
        assert health.status_code == 503 and "127.0.0.1" not in health.text
        page = unescape(client.get("/admin/midaz_streaming/outboxevent/").text)
        note = re.search(r'class="errornote">(.*?)</p>', page, re.DOTALL)[1]
        assert f"{problem['problem']} {problem['remedy']}" in note
        report = build_status_report()
        [reported] = report["problems"]
        assert reported["problem"].startswith(problem["problem"])
        assert reported["remedy"] == problem["remedy"]
        assert "hunter2" not in page + str(report)

    return check


def allow_producer_ids(kafka):
    """Kafka gives a producer id only to a user who may write to some topic."""
    kafka.grant_permissions("unrelated", AclOperation.WRITE)


def assert_recovery(client):
    wait_until(lambda: not OutboxEvent.objects.exists(), 60)
    assert client.get("/health/streaming").status_code == 200


def test_refused_connection_is_diagnosed(kafka_stream, configure, assert_diagnosis):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        configure(STREAMING_BROKERS=f"127.0.0.1:{closed_port.getsockname()[1]}")
        assert_diagnosis("connection was refused", "Start the broker")


@pytest.mark.parametrize(
    ("settings", "cause", "remedy"),
    [
        ({"STREAMING_TLS_CA_CERT": ""}, "certificate is not trusted", "STREAMING_TLS_CA_CERT"),
        ({"STREAMING_SASL_PASSWORD": "hunter2"}, "wrong user name or password", "SASL_PASSWORD"),
        ({"STREAMING_SASL_MECHANISM": "plain"}, "does not offer this SASL mechanism", "MECHANISM"),
        (
            {
                "STREAMING_TLS_ENABLED": "no",
                "STREAMING_TLS_CA_CERT": "",
                "STREAMING_SASL_ALLOW_PLAINTEXT": "yes",
            },
            "another protocol",
            "STREAMING_TLS_ENABLED",
        ),
        (NO_SASL, "another protocol", "STREAMING_SASL_"),
        ({"STREAMING_SASL_USERNAME": "limited"}, "may not use the topic", "ACLs"),
        ({"STREAMING_TOPIC_AUTO_PROVISION": False}, "is missing", "AUTO_PROVISION"),
    ],
    ids=["certificate", "password", "mechanism", "no_tls", "no_sasl", "no_acl", "no_topic"],
)
def test_wrong_setting_is_diagnosed(
    kafka_stream, kafka, configure, assert_diagnosis, settings, cause, remedy
):
    allow_producer_ids(kafka)
    configure(**kafka.build_secure_settings() | settings)
    assert_diagnosis(cause, remedy)


def test_missing_write_acl_is_diagnosed_until_granted(
    kafka_stream, kafka, configure, assert_diagnosis, client
):
    allow_producer_ids(kafka)
    kafka.create_topic(kafka_stream.topic)
    kafka.grant_permissions(kafka_stream.topic, AclOperation.READ)
    configure(**kafka.build_secure_settings("limited"))
    assert_diagnosis("may not use the topic", "ACLs")
    assert "DescribeConfigs" in " ".join(build_status_report()["warnings"])
    kafka.grant_permissions(kafka_stream.topic, AclOperation.WRITE)
    assert_recovery(client)


def test_compacted_topic_is_diagnosed(kafka_stream, kafka, assert_diagnosis):
    kafka.create_topic(kafka_stream.topic, config={"cleanup.policy": "compact"})
    assert_diagnosis("is compacted", "cleanup.policy")
    assert kafka_stream.read() == []


@pytest.mark.parametrize(
    ("api_key", "error_code", "cause", "remedy"),
    [
        (mock_kafka.PRODUCE, KafkaError.UNSUPPORTED_COMPRESSION_TYPE, "codec", "COMPRESSION"),
        (
            mock_kafka.INIT_PRODUCER_ID,
            KafkaError.CLUSTER_AUTHORIZATION_FAILED,
            "producer id",
            "WriteDataIdempotently",
        ),
    ],
    ids=["codec", "producer_id"],
)
def test_refused_request_is_diagnosed(
    kafka_stream, configure, assert_diagnosis, client, api_key, error_code, cause, remedy
):
    with mock_kafka.MockKafka() as broker:
        broker.create_topic(kafka_stream.topic)
        broker.fail_requests(api_key, error_code)
        configure(STREAMING_BROKERS=broker.address)
        assert_diagnosis(cause, remedy)
        broker.clear_errors(api_key)
        assert_recovery(client)


def test_stopped_broker_is_diagnosed_as_too_few_replicas_or_no_leader(
    kafka_stream, kafka_cluster, configure, assert_diagnosis, client
):
    single_source = f"{kafka_stream.source}-single"
    single_topic = f"lerian.streaming.{single_source}"
    kafka_cluster.create_topic(kafka_stream.topic, config={"min.insync.replicas": "3"})
    kafka_cluster.create_topic(single_topic, replicas=1)
    broker_id = kafka_cluster.kill_leader(single_topic)
    try:
        wait_until(lambda: kafka_cluster.find_leader(single_topic) == -1, 60, 0.2)
        configure(
            STREAMING_BROKERS=kafka_cluster.address,
            STREAMING_CLOUDEVENTS_SOURCE=single_source,
            STREAMING_TOPIC_REPLICATION_FACTOR=1,
        )
        assert_diagnosis("has no leader", "Start the brokers")
        configure(
            STREAMING_CLOUDEVENTS_SOURCE=kafka_stream.source, STREAMING_TOPIC_REPLICATION_FACTOR=-1
        )
        OutboxEvent.objects.all().delete()
        assert_diagnosis("fewer in-sync replicas", "Start the brokers")
    finally:
        kafka_cluster.start_broker(broker_id)
    assert_recovery(client)
