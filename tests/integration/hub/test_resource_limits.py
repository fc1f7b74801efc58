"""Memory and file descriptors are bounded in total, however many subscriptions there are."""

import os
import resource
import socket
from collections import Counter, deque
from contextlib import ExitStack
from threading import Thread

import psutil
import pytest
from django.db import connection

from midaz_streaming.hub import scheduler
from midaz_streaming.hub.models import Delivery, Subscription
from tests.integration.hub.conftest import queue_deliveries
from tests.servers import wait_until

MEGABYTE = 1_000_000


@pytest.fixture
def descriptors():
    """Raises this process's descriptor limit for a thousand servers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    with ExitStack() as stack:
        yield stack
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def create_listener(stack, host="127.0.0.1"):
    """Return a socket that accepts connections and never reads, and its URL."""
    server = stack.enter_context(socket.create_server((host, 0), backlog=4096))
    return server, f"http://{host}:{server.getsockname()[1]}/"


def create_backlog(urls):
    """Create a subscription and a delivery for each URL."""
    subscriptions = Subscription.objects.bulk_create(
        Subscription(tenant_id="crowd", event_types=["*"], endpoint=url) for url in urls
    )
    Delivery.objects.bulk_create(
        Delivery(subscription=row, created=0, due=0, body=b"{}") for row in subscriptions
    )


def measure_peaks(worker, condition, seconds=90):
    """Wait for `condition`, and return the hub's peak memory and descriptor count."""
    resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    process, memory, descriptor_count = psutil.Process(worker.pid), [], []

    def take_sample():
        memory.append(process.memory_info().rss)
        descriptor_count.append(process.num_fds())
        return condition()

    wait_until(take_sample, seconds, 0.1)
    worker.kill()
    assert (
        "Too many open descriptor_count" not in worker.output and "Traceback" not in worker.output
    )
    return max(memory), max(descriptor_count)


@pytest.mark.slow
def test_healthy_endpoint_is_served_while_1200_hang(hub, receiver, descriptors):
    create_backlog([create_listener(descriptors)[1]] * 1200)
    hub.create_subscription("/healthy")  # It has the last turn.
    hub.write_records(*map(hub.build_record, range(200)))
    memory, descriptor_count = measure_peaks(
        hub.start_process(), lambda: len(set(receiver.list_event_ids("/healthy"))) == 200
    )
    assert 256 < descriptor_count < 700
    assert memory < 400 * MEGABYTE
    errors = Counter(Delivery.objects.values_list("last_error", flat=True))
    assert not [error for error in errors if not error.startswith(("No answer", "HTTP")) and error]
    # The healthy endpoint did not wait for the others' full timeouts.
    assert errors["No answer within 15 seconds"] <= scheduler.POOL_SLOTS


@pytest.mark.slow
def test_idle_connections_to_1200_hosts_are_bounded(hub, descriptors):
    def respond_once(server):
        client = descriptors.enter_context(server.accept()[0])
        client.recv(4096)
        client.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    servers = dict(
        create_listener(descriptors, f"127.1.{n // 200}.{n % 200 + 1}") for n in range(1200)
    )
    for server in servers:
        Thread(target=respond_once, args=[server], daemon=True).start()
    create_backlog(servers.values())
    _, descriptor_count = measure_peaks(
        hub.start_process(), lambda: not Delivery.objects.exclude(due=None).exists()
    )
    assert descriptor_count < 700
    assert set(Delivery.objects.values_list("attempts", flat=True)) == {1}


@pytest.mark.slow
def test_backlog_of_large_events_uses_bounded_memory(hub, receiver, descriptors):
    """600 MB wait in the database, half of them for an endpoint that never reads."""
    unresponsive_url = create_listener(descriptors)[1]
    create_backlog([unresponsive_url, receiver.url + "/crowd"] * 30)
    for subscription in Subscription.objects.all():
        queue_deliveries(subscription, 9)
    with connection.cursor() as cursor:
        pad = f"convert_to(repeat('x', {MEGABYTE}), 'UTF8')"
        cursor.execute(f"UPDATE {Delivery._meta.db_table} SET body = {pad}")
    receiver.calls["/crowd"] = deque(maxlen=1)
    delivered = Delivery.objects.filter(delivered=True)
    memory, _ = measure_peaks(hub.start_process(), lambda: delivered.count() == 300)
    assert memory < 400 * MEGABYTE


@pytest.mark.slow
def test_large_records_from_kafka_use_bounded_memory(hub, receiver):
    for _ in range(3):
        hub.create_subscription("/hook")
    random_text = os.urandom(MEGABYTE // 2).hex()
    hub.write_records(*(hub.build_record(number, {"pad": random_text}) for number in range(100)))
    receiver.calls["/hook"] = deque(maxlen=1)
    delivered = Delivery.objects.filter(delivered=True)
    memory, _ = measure_peaks(hub.start_process(), lambda: delivered.count() == 300)
    assert memory < 400 * MEGABYTE
