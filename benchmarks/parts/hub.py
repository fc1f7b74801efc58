"""The hub's delivery rate, against a client that only posts, and the cost of a pull page."""

import json
import subprocess
import sys
from urllib.request import urlopen
from uuid import uuid4

from benchmarks.report import Result
from benchmarks.rounds import MICROSECONDS
from tests import wire
from tests.servers import find_free_port


def measure_hub(harness):
    small_hub = _start_hub_project(harness)
    payloads = small_hub("transactions.create_sample_payloads", 1000)
    url = _start_receiver(harness)
    for work, tenant_count in (
        ("Hub, from Kafka to webhooks", 10),
        ("Hub, with 1,000 busy tenants", 1000),
    ):
        our_rates, bare_rates = _measure_rates(harness, url, payloads, tenant_count)
        yield Result(work, "/s", our_rates, "bare aiohttp", bare_rates, at_least=0.3)

    large_hub = _start_hub_project(harness)
    small_hub("hub.create_subscriptions", 10, url)
    large_hub("hub.create_subscriptions", 10_000, url)
    large_times, small_times = [], []
    for _ in range(5):
        large_times.append(large_hub("hub.measure_matching", payloads[0]) * MICROSECONDS)
        small_times.append(small_hub("hub.measure_matching", payloads[0]) * MICROSECONDS)
    yield Result("Hub, matching with 10,000 subscriptions", " µs", large_times, "10", small_times)
    yield _measure_pull_pages(harness, payloads[0])


def _measure_pull_pages(harness, payload):
    """Compare a page at the end of a pull subscription's deliveries with one at their start."""
    contender = _start_hub_project(harness)
    delivery_count = harness.select_size(1_000_000, 5000)
    first_times, last_times = contender("hub.measure_pull_pages", payload, delivery_count)
    return Result(
        f"Pull API, a page of 100 at the end of {delivery_count:,} deliveries",
        " µs",
        [seconds * MICROSECONDS for seconds in last_times],
        "at the start",
        [seconds * MICROSECONDS for seconds in first_times],
        at_most=1.25,
    )


def _start_hub_project(harness):
    return harness.start_contender("disabled", BENCH_HUB="1")


def _start_receiver(harness):
    port = find_free_port()
    command = [sys.executable, "-m", "benchmarks.receiver", str(port)]
    receiver = harness.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
    harness.callback(receiver.terminate)
    return f"http://127.0.0.1:{port}/"


def _measure_rates(harness, url, payloads, tenant_count):
    """Return the requests a second that the receiver saw from the hub, and from the client."""
    contender = _start_hub_project(harness)
    event_count = harness.select_size(15_000, 2000)

    def read_rate():
        with urlopen(url) as response:
            request_count, rate = json.load(response)
        assert request_count == event_count
        return rate

    contender("hub.create_subscriptions", tenant_count, url)
    records = (
        wire.build_midaz_record(
            contender.source,
            "transaction.posted",
            uuid4(),
            payloads[index % len(payloads)],
            tenantid=f"tenant-{index % tenant_count}",
            subject=str(uuid4()),
        )
        for index in range(event_count)
    )
    wire.write_records(harness.kafka.address, records)
    our_rates, bare_rates = [], []
    for _ in range(harness.select_size(3, 1)):
        contender.run_command(
            "streaming_hub",
            "--idle-exit=1",
            STREAMING_CONSUMER_GROUP=uuid4().hex,
            STREAMING_CONSUMER_APPS=contender.source,
        )
        our_rates.append(read_rate())
        contender("hub.post_stored_bodies", url)
        bare_rates.append(read_rate())
    return our_rates, bare_rates
