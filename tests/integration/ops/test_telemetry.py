"""Metrics and traces, read by a real Prometheus and from real gunicorn workers."""

import json
import re
import signal
import socket
import subprocess
from contextlib import suppress
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

from tests import wire
from tests.conftest import require_programs
from tests.manual import read_code
from tests.servers import find_free_port, wait_until
from tests.servers.base import find_program

pytestmark = pytest.mark.slow

SERVICE = """
    import os, time
    from django.core.management import call_command
    from opentelemetry import metrics, trace
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.trace import TracerProvider
    from prometheus_client import start_http_server
    from midaz_streaming import handler

    metrics.set_meter_provider(MeterProvider(metric_readers=[PrometheusMetricReader()]))
    trace.set_tracer_provider(TracerProvider())
    start_http_server(int(os.environ["PORT"]), "127.0.0.1")

    @handler("transaction.canceled")
    def show_trace(event):
        span = trace.get_current_span()
        print(f"handled in {span.context.trace_id:032x} under {span.parent.span_id:016x}")

    with trace.get_tracer("test").start_as_current_span("request") as span:
        services.cancel(services.hold("@a", "@b", 1).pk)
        print(f"written in {span.context.trace_id:032x} under {span.context.span_id:016x}")
    with tenant(""):
        services.post("@a", "@b", 1)
    call_command("streaming_consume")
"""


def test_prometheus_reads_metrics_and_handler_continues_trace(processes, stream, kafka, tmp_path):
    with require_programs():
        prometheus = find_program("prometheus", "prometheus")
    kafka.create_topic(stream.topic)
    unmatched = [
        wire.build_midaz_record(stream.source, f"thing.kind{number}", number)
        for number in range(70)
    ]
    wire.write_records(
        kafka.address, [*unmatched, wire.build_midaz_record(stream.source, "a.b", "")]
    )
    port, web_address = find_free_port(), f"127.0.0.1:{find_free_port()}"
    service = processes.start_script(
        SERVICE,
        PORT=port,
        STREAMING_CONSUMER_GROUP=stream.source,
        STREAMING_CONSUMER_APPS=stream.source,
    )
    job = {
        "job_name": "ledger",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{port}"]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

    def run_query(query):
        try:
            with urlopen(
                f"http://{web_address}/api/v1/query?{urlencode({'query': query})}"
            ) as response:
                return [sample["value"][1] for sample in json.load(response)["data"]["result"]]
        except URLError:
            return None

    labels = f'topic="{stream.topic}",operation="send",outcome="produced"'
    expected = {
        f"streaming_emitted_total{{{labels}}}": "1",
        'streaming_emit_duration_ms_count{outcome="produced"}': "1",
        'streaming_consumer_dlq_total{cause_kind="codec"}': "1",
        "count(streaming_consumer_unmatched_total)": "65",
        'streaming_consumer_unmatched_total{event_key="other"}': "6",
        'streaming_outbox_parked{database="default"}': "1",
        "streaming_outbox_backlog": "0",
        "streaming_outbox_oldest_age_seconds": "0",
    }
    with subprocess.Popen(
        [
            prometheus,
            "--config.file=prometheus.yml",
            f"--web.listen-address={web_address}",
            "--storage.tsdb.path=data",
        ],
        cwd=tmp_path,
    ) as server:
        try:
            for query, number in expected.items():
                wait_until(lambda: run_query(query) == [number], pause=0.3)  # noqa: B023
        finally:
            server.terminate()
    trace_id, span_id = re.search(r"written in (\w+) under (\w+)", service.stop()).groups()
    assert f"handled in {trace_id} under {span_id}" in service.output
    assert stream.read()[-1].headers["traceparent"].startswith(f"00-{trace_id}-{span_id}-")


def find_consecutive_ports(count):
    while True:
        first_port = find_free_port()
        with suppress(OSError):
            for port in range(first_port, first_port + count):
                socket.create_server(("127.0.0.1", port)).close()
            return range(first_port, first_port + count)


def scrape_samples(ports, name):
    """Return the value of the metric `name` on each port, or None if it is absent."""
    values = []
    for port in ports:
        match = None
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            match = re.search(rf"^{name}\b.* (\S+)$", response.read().decode(), re.MULTILINE)
        values.append(float(match[1]) if match else None)
    return values


def test_documented_recipe_serves_metrics_of_each_gunicorn_worker(processes, tmp_path):
    ports, address = find_consecutive_ports(2), f"127.0.0.1:{find_free_port()}"
    [recipe] = [code for code in read_code("operating.md") if "post_fork" in code]
    config_path = tmp_path / "gunicorn.conf.py"
    config_path.write_text(recipe.replace("9464", str(ports[0])).replace("0.0.0.0", "127.0.0.1"))
    options = ("--config", config_path, "--bind", address, "--workers", 2, "--preload")
    server = processes.start_python("-m", "gunicorn", *options, "testproject.wsgi")
    wait_until(lambda: scrape_samples(ports, "streaming_outbox_parked") == [0, 0], 60, 0.2)

    def count_emitted():
        return sum(filter(None, scrape_samples(ports, "streaming_emitted_total")))

    body = json.dumps({"source": "@a", "destination": "@b", "amount": 1}).encode()
    for _ in range(10):
        urlopen(f"http://{address}/transactions", body).close()
    wait_until(lambda: count_emitted() == 10, 30, 0.2)

    server.send_signal(signal.SIGHUP)
    wait_until(
        lambda: count_emitted() == 0 and scrape_samples(ports, "streaming_outbox_parked") == [0, 0],
        60,
        0.2,
    )
