"""Real consumers on topics that change under them, and on records from other writers."""

import json
import signal
from contextlib import closing
from urllib.request import urlopen

import pytest
from confluent_kafka import Consumer, TopicPartition, Uuid
from confluent_kafka.admin import ConfigResource

from midaz_streaming.hub.models import Delivery, Subscription
from tests import wire
from tests.servers import find_free_port, wait_until
from tests.unit.contract.test_decode import build_structured_record

pytestmark = pytest.mark.slow

METRICS = """
    import os
    from opentelemetry import metrics
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.sdk.metrics import MeterProvider
    from prometheus_client import start_http_server

    metrics.set_meter_provider(MeterProvider(metric_readers=[PrometheusMetricReader()]))
    start_http_server(int(os.environ["PORT"]), "127.0.0.1")
"""


def read_samples(port, name):
    with urlopen(f"http://127.0.0.1:{port}/") as response:
        lines = response.read().decode().splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith(name + "{")]


def read_metric(port, name):
    return sum(read_samples(port, name))


def list_retention_warnings(service):
    return [warning for warning in service.read_status()["warnings"] if ".dlq after" in warning]


def write_jobs(service, prefix, count):
    ids = [f"{prefix}{number}" for number in range(count)]
    service.write_records(*(service.build_record("job.done", event_id) for event_id in ids))
    return ids


@pytest.mark.parametrize("count", [3, 20])
def test_recreated_topic_is_read_from_start(service, count):
    service.create_topics()
    old, port = write_jobs(service, "old", 5), find_free_port()
    consumer = service.start_script(METRICS, PORT=port)
    wait_until(lambda: service.read_committed_offset() == 5)
    consumer.send_signal(signal.SIGSTOP)  # So that it never sees the topic missing or short.
    admin = service.kafka.create_admin_client()
    admin.delete_topics([service.ledger.topic])[service.ledger.topic].result()
    wait_until(lambda: service.ledger.topic not in admin.list_topics(timeout=5).topics)
    service.kafka.create_topic(service.ledger.topic)
    new = write_jobs(service, "new", count)
    consumer.send_signal(signal.SIGCONT)
    wait_until(
        lambda: len(service.effects) == 5 + count and service.read_committed_offset() == count
    )
    assert service.effects == old + new
    assert read_metric(port, "streaming_consumer_gaps_total") == 1
    assert "deleted and created again" in consumer.stop()
    assert "deleted and created again" in " ".join(service.read_status()["warnings"])


def test_offset_with_zero_topic_id_is_kept_when_broker_assigns_real_id(service):
    service.create_topics()
    event_ids = write_jobs(service, "event", 3)
    options = {"bootstrap.servers": service.kafka.address, "group.id": service.group}
    with closing(Consumer(options)) as client:
        metadata = json.dumps({"topic_id": str(Uuid(0, 0))})
        offset = TopicPartition(service.ledger.topic, 0, 2, metadata)
        client.commit(offsets=[offset], asynchronous=False)
    assert "may have missed" not in service.run_consumer()
    assert service.effects == event_ids[2:]


@pytest.mark.parametrize("count", [7, 10])
def test_retention_past_committed_offset_reports_gap(service, count):
    service.create_topics()
    old = write_jobs(service, "old", 5)
    service.run_consumer()
    new, port = write_jobs(service, "new", count), find_free_port()
    admin = service.kafka.create_admin_client()
    for future in admin.delete_records([TopicPartition(service.ledger.topic, 0, 12)]).values():
        future.result()
    assert "Kafka deleted 7 records" in service.read_status()["problems"][0]["problem"]
    consumer = service.start_script(METRICS, PORT=port)
    wait_until(lambda: service.read_committed_offset() == 5 + count)
    assert service.effects == old + new[7:]
    assert read_metric(port, "streaming_consumer_gaps_total") == 1
    assert "Kafka deleted 7 records from offset 5 before they were read" in consumer.stop()
    report = service.read_status()
    assert not report["problems"] and "Kafka deleted 7 records" in " ".join(report["warnings"])


def test_metrics_show_lag_and_retries(service, tmp_path):
    service.create_topics()
    (outage_file := tmp_path / "down").touch()
    write_jobs(service, "before", 2)
    service.write_records(
        *(
            service.build_record("job.done", name, {"outage_file": str(outage_file)}, subject=name)
            for name in "ab"
        )
    )
    write_jobs(service, "after", 3)
    service.start_script(METRICS, PORT=(port := find_free_port()))
    wait_until(lambda: service.calls)
    # An alert on `increase()` needs each series to exist before its first increment.
    assert read_samples(port, "streaming_consumer_dlq_total") == [0, 0, 0]

    def read_gauges():
        names = ("lag", "retrying", "oldest_retry_age_seconds")
        return [read_metric(port, f"streaming_consumer_{name}") for name in names]

    wait_until(lambda: (values := read_gauges())[:2] == [5, 2] and 0.5 < values[2] < 60, pause=0.2)
    outage_file.unlink()
    wait_until(lambda: read_gauges() == [0, 0, 0], pause=0.2)


def test_dead_letter_topic_is_created_with_unlimited_retention(service):
    service.create_topics()
    service.write_records(service.build_record("job.done", "x", time="never"))
    service.run_consumer()
    admin, topic = (
        service.kafka.create_admin_client(),
        ConfigResource("topic", f"{service.stream.topic}.dlq"),
    )
    assert admin.describe_configs([topic])[topic].result()["retention.ms"].value == "-1"
    assert list_retention_warnings(service) == []


def test_status_warns_of_dead_letters_that_expire(service):
    service.create_topics()
    service.kafka.create_topic(f"{service.stream.topic}.dlq")
    [warning] = list_retention_warnings(service)
    assert f"{service.stream.topic}.dlq after 7 days" in warning


def test_consumer_handles_lenient_payloads_and_other_cloudevent_modes(service):
    service.create_topics()
    values = {
        "huge": b'{"a": 1e999}',
        "surrogate": rb'{"a": "\ud800"}',
        "latin": '{"a": "Pão"}'.encode("latin-1"),
        "broken": b"{",
    }
    service.write_records(
        *(
            service.build_record("job.done", name) | {"value": value}
            for name, value in values.items()
        ),
        service.build_record("unread.thing", "unread") | {"value": b"{"},
        service.build_record("unread.thing", "lines", datacontenttype="application/x-ndjson")
        | {"value": b"{}\n{}\n"},
        service.build_record("transaction.posted", "null", {"id": "t1", "operations": None}),
        service.build_record("awaited.wrapped", "async"),
        service.build_record("job.done", "timeless", time=None),
        build_structured_record(service.build_record("job.done", "structured")),
    )
    reader = """
        from midaz_streaming import handler
        handler("transaction.*")(lambda event: print("operations:", event.transaction.operations))
    """
    assert "operations: ()" in service.start_script(reader, "--idle-exit=0.7").wait_for_exit()
    assert service.effects == [
        "huge",
        "surrogate",
        "latin",
        "unread",
        "lines",
        "async",
        "timeless",
        "structured",
    ]
    assert list(service.error_messages) == ["broken"]


def test_hub_dead_letters_are_listed_and_replayed(service):
    service.create_topics()
    url = f"http://127.0.0.1:{find_free_port()}/"
    Subscription.objects.create(tenant_id="default", event_types=["*"], endpoint=url)
    misrouted_record = wire.build_midaz_record(service.lender.source, "job.done", "stray")
    service.write_records(misrouted_record | {"topic": service.ledger.topic})
    service.processes.start_command(
        "streaming_hub", "--idle-exit=0.7", STREAMING_CONSUMER_APPS=service.ledger.source
    ).wait_for_exit()

    def run_dlq(*arguments):
        hub_only = f"""
            from django.core.management import call_command
            from midaz_streaming.consumer.registry import registry

            registry.handlers.clear()
            call_command("streaming_dlq", "--json", *{arguments!r})
        """
        letter = json.loads(service.processes.start_script(hub_only).wait_for_exit())
        return letter["producer-id"], letter["state"]

    hub = f"{service.group}.hub"
    assert [run_dlq(), run_dlq("--replay", "stray"), run_dlq("--replay", "all")] == [
        (hub, "open"),
        (hub, "replayed"),
        (hub, "handled"),
    ]
    assert ([delivery.event_id for delivery in Delivery.objects.all()], service.effects) == (
        ["stray"],
        [],
    )
