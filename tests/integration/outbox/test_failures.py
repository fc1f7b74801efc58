"""The stored delivery error, the health port and the exit, while the backend fails."""

import time
from urllib.error import URLError
from urllib.request import urlopen

import pytest

from midaz_streaming.models import DeliveryError
from midaz_streaming.ops import drain
from midaz_streaming.outbox import process
from midaz_streaming.outbox.delivery_errors import get_delivery_error
from midaz_streaming.outbox.poller import OutboxPoller
from tests.integration.outbox.backends import UnresponsiveBackend
from tests.integration.outbox.support import (
    build_ledger_environment,
    get_order_numbers,
    keep_events_unsent,
    on_each_database,
    outbox,
    publish_orders,
)
from tests.recorder import RecordingBackend
from tests.servers import find_free_port, wait_until

TOPIC = "lerian.streaming.ledger"
# Like gunicorn's worker, it turns SIGTERM into a normal exit.
WORKER_SCRIPT = """
    import signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    publish("order.placed", {"n": 0})
    print("Published")
    time.sleep(100)
"""


class BrokenBackend(RecordingBackend):
    is_broken = True

    def __init__(self):
        if self.is_broken:
            raise RuntimeError("no credentials")


def test_failing_backend_constructor_fails_no_request_and_events_wait(
    sent, configure, client, monkeypatch, caplog
):
    configure(STREAMING_BACKEND=BrokenBackend)
    assert client.get("/v1/streaming/manifest").status_code == 200
    publish_orders(range(2), subject=lambda _: "one")
    failure = wait_until(lambda: get_delivery_error("default", TOPIC), 10)
    assert (failure.message, outbox.count()) == ("RuntimeError: no credentials", 2)
    assert caplog.text.count("could not be started") == 1
    monkeypatch.setattr(BrokenBackend, "is_broken", False)
    assert get_order_numbers(sent.events) == [0, 1]
    assert get_delivery_error("default", TOPIC) is None


@on_each_database
def test_delivery_error_is_stored_without_credentials_until_recovery(sent):
    sent.fail(lambda event: ConnectionError("\N{MONEY BAG} password=hunter2"))
    publish_orders([0])
    failure = wait_until(lambda: get_delivery_error("default", TOPIC), 10)
    assert failure.message == "ConnectionError: \\U0001f4b0 password=***"
    assert get_delivery_error("default", "lerian.streaming.lender") is None
    sent.fail(None)
    sent.wait()
    assert get_delivery_error("default", TOPIC) is None
    publish_orders([1])
    wait_until(lambda: publish_orders([2]) or not DeliveryError.objects.exists(), 10)


def get_http_status(port):
    try:
        with urlopen(f"http://127.0.0.1:{port}/", timeout=5) as response:
            return response.status
    except URLError:
        return None


@pytest.mark.slow
def test_outage_leaves_relay_healthy_and_sigterm_exits_within_five_seconds(
    database, sent, bare_processes
):
    with keep_events_unsent():
        publish_orders([1])
    port = find_free_port()
    environment = build_ledger_environment(database, UnresponsiveBackend)
    del environment["STREAMING_CLOSE_TIMEOUT_S"]
    kafka = {"STREAMING_BACKEND": "kafka", "STREAMING_BROKERS": f"127.0.0.1:{find_free_port()}"}
    relay = bare_processes.start_command("streaming_relay", "--health-port", port, **environment)
    wait_until(lambda: "Sending" in relay.output)
    wait_until(lambda: "not acknowledged" in str(get_delivery_error("default", TOPIC)), 10)
    assert get_http_status(port) == 200
    worker = bare_processes.start_script(WORKER_SCRIPT, **environment | kafka)
    wait_until(lambda: "Published" in worker.output)
    started_at = time.monotonic()
    for running in (relay, worker):
        running.terminate()
    for running in (relay, worker):
        running.wait_for_exit()
    assert time.monotonic() - started_at < 5
    assert outbox.count() == 2


def test_relay_whose_database_fails_is_not_making_progress(sent, monkeypatch):
    def fail_poll(poller, repository):
        raise ConnectionError("down")

    started_at = time.monotonic()
    monkeypatch.setattr(drain, "STALL_SECONDS", 1.5)
    process.start_polling()
    wait_until(lambda: process.list_relays()[0].progress_at)
    assert drain.is_making_progress(started_at)
    with monkeypatch.context() as patch:
        patch.setattr(OutboxPoller, "run", fail_poll)
        wait_until(lambda: not drain.is_making_progress(started_at), 10)
    wait_until(lambda: drain.is_making_progress(started_at), 10)
