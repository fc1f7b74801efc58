"""What the commands share, the output of `streaming_tail --json`, and a handler's span."""

import gc
import json
import signal
import socket
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from django.core.management import CommandError
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from midaz_streaming.consumer.inbox import Inbox
from midaz_streaming.consumer.registry import registry
from midaz_streaming.management.health import run_health_server
from midaz_streaming.testing import build_event
from tests import wire
from tests.integration.consumer.conftest import get_health_status
from tests.support import run_command

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


def get_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    return handlers, gc.get_threshold(), gc.get_freeze_count()


@pytest.mark.slow
def test_call_command_restores_signal_handlers_and_garbage_collector(
    kafka, kafka_stream, configure
):
    kafka.create_topic(kafka_stream.topic)
    configure(STREAMING_CONSUMER_GROUP=kafka_stream.source)
    configure(STREAMING_CONSUMER_APPS=kafka_stream.source)
    expected = get_process_state()
    for arguments in (
        ["streaming_relay", "--once"],
        ["streaming_audit"],
        ["streaming_backfill"],
        ["streaming_consume", "--idle-exit=0"],
    ):
        run_command(*arguments)
        assert get_process_state() == expected, arguments


def test_health_server_reports_callback_and_rejects_unusable_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for unusable_port, message in ((port, "can't be bound"), (70_000, "between 1 and")):
            with pytest.raises(CommandError, match=message), run_health_server(unusable_port, bool):
                pass
    with run_health_server(port, iter([True, False]).__next__):
        assert [get_health_status(port), get_health_status(port)] == [200, 503]
    with pytest.raises(OSError, match="refused"):
        get_health_status(port)


@pytest.mark.slow
def test_tail_json_includes_partition_offset_and_broker_time(kafka, kafka_stream):
    kafka.create_topic(kafka_stream.topic, 2)
    now = datetime.now(UTC).replace(microsecond=0)
    position = {"partition": 1, "timestamp": int(now.timestamp()) * 1000}
    records = [
        wire.build_midaz_record(kafka_stream.source, "a.b", name, offset="forged") | position
        for name in ("first", "second")
    ]
    wire.write_records(kafka.address, records)
    output = run_command("streaming_tail", "--no-follow", "--json")
    document = json.loads(output.splitlines()[1])
    assert (document["id"], document["partition"], document["offset"]) == ("second", 1, 1)
    assert datetime.fromisoformat(document["brokertime"]) == now
    assert "forged" not in output


def test_failing_handler_span_follows_messaging_conventions(database, handler, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)

    @handler("job.done", batch=True)
    def fail_unless_batch(events):
        if len(events) == 1:
            raise KeyError(events[0].data["card"])

    events = [build_event("job.done", {"card": "4111-secret"}, id=name) for name in "ab"]
    for event in events:
        event.headers["traceparent"] = f"00-{TRACE_ID}-b7ad6b7169203331-01"
        event.partition, event.offset = 2, 17
    with suppress(KeyError):
        Inbox("reports").handle(events[:1], registry.handlers)
    Inbox("reports").handle(events, registry.handlers)
    failed_span, batch_span = exporter.get_finished_spans()
    assert (failed_span.name, failed_span.status.status_code, failed_span.context.trace_id) == (
        "process lerian.streaming.ledger",
        trace.StatusCode.ERROR,
        int(TRACE_ID, 16),
    )
    assert dict(failed_span.attributes) == {
        "messaging.system": "kafka",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.consumer.group.name": "reports",
        "messaging.destination.name": "lerian.streaming.ledger",
        "messaging.destination.partition.id": "2",
        "messaging.kafka.offset": 17,
        "messaging.message.id": "a",
        "cloudevents.event_type": "studio.lerian.ledger.job.done",
        "error.type": "KeyError",
    }
    assert "4111-secret" not in failed_span.to_json()
    assert batch_span.status.is_unset
    assert (batch_span.attributes["messaging.batch.message_count"], len(batch_span.links)) == (2, 2)
