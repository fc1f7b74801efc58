"""How fast events reach handlers, from one partition of one tenant."""

from functools import partial
from statistics import median
from uuid import uuid4

from benchmarks.report import Result
from tests import wire

FAILING_SUBJECT = "failing"
# PostgreSQL allows 100 connections, and each worker takes one.
MAX_WORKERS = 80


def _create_topic(harness, payloads, event_count, failure_interval=0):
    """Return the source of a new topic with `event_count` subjects.

    With `failure_interval`, an event of `FAILING_SUBJECT` comes first and recurs at that interval.
    """
    source = f"bench-{uuid4().hex[:8]}"
    harness.kafka.create_topic(f"lerian.streaming.{source}")

    def generate_records():
        for index in range(event_count):
            subjects = [str(uuid4())]
            if failure_interval and index % failure_interval == 0:
                subjects.insert(0, FAILING_SUBJECT)
            for subject in subjects:
                payload = payloads[index % len(payloads)] | {"id": subject}
                yield wire.build_midaz_record(
                    source, "transaction.posted", uuid4(), payload, subject=subject
                )

    wire.write_records(harness.kafka.address, generate_records())
    return source


def _run_consumer(harness, contender, function_name, source, *arguments):
    """Return the rate of a new process, which inherits no threads or connections."""
    process = harness.start_sibling(contender)
    rate = process(f"consumers.{function_name}", source, uuid4().hex, *arguments)
    process.stop_process()
    return rate


def _run_alternately(harness, *runs):
    """Return the list of rates of each of `runs`, which take turns."""
    rounds = [[run() for run in runs] for _ in range(harness.select_size(3, 1))]
    return [list(rates) for rates in zip(*rounds, strict=True)]


def measure_consumers(harness):
    names = ["disabled", "django-kafka", "FastStream"]
    ours, django_kafka, faststream = harness.start_contenders(names)
    sample_count = harness.select_size(300, 10)
    payloads = harness.start_contender("none")("transactions.create_sample_payloads", sample_count)
    create_topic = partial(_create_topic, harness, payloads)

    def bind_run(*arguments):
        return partial(_run_consumer, harness, *arguments)

    event_count, serial_count = harness.select_size((3000, 100), (200, 20))
    source = create_topic(event_count)
    our_rates, blocked_rates, django_kafka_rates, faststream_rates = _run_alternately(
        harness,
        bind_run(ours, "run_ours", source, "call", event_count, 32),
        bind_run(ours, "run_ours", create_topic(event_count, 100), "call", event_count, 32),
        bind_run(
            django_kafka, "run_django_kafka", create_topic(serial_count), "call", serial_count
        ),
        bind_run(faststream, "run_faststream_workers", source, "call", event_count, MAX_WORKERS),
    )
    work = "Handlers of 20 ms on one partition, concurrency 32"
    yield Result(work, "/s", our_rates, "django-kafka", django_kafka_rates, at_least=20)
    baseline = f"FastStream, {MAX_WORKERS} workers (no order; a crash loses events)"
    yield Result(work, "/s", our_rates, baseline, faststream_rates)
    work = "The same, with one ordering key failing"
    yield Result(work, "/s", blocked_rates, "none failing", our_rates, at_least=0.9)

    event_count = harness.select_size(4000, 200)
    source = create_topic(event_count)
    concurrencies = (1, 2, 4, 8)
    django_kafka_rates, *rates_by_concurrency = _run_alternately(
        harness,
        bind_run(django_kafka, "run_django_kafka", source, "write", event_count),
        *(bind_run(ours, "run_ours", source, "write", event_count, n) for n in concurrencies),
    )
    our_rates = max(rates_by_concurrency, key=median)
    concurrency = concurrencies[rates_by_concurrency.index(our_rates)]
    work = f"Handlers that only write a row, concurrency {concurrency}"
    yield Result(work, "/s", our_rates, "django-kafka", django_kafka_rates, at_least=2)

    event_count = harness.select_size(40_000, 4000)
    source = create_topic(event_count)
    our_rates, faststream_rates = _run_alternately(
        harness,
        bind_run(ours, "run_ours", source, "read", event_count, 1),
        bind_run(faststream, "run_faststream_batches", source, "read", event_count),
    )
    yield Result(
        "Consuming in batches", "/s", our_rates, "FastStream", faststream_rates, at_least=2
    )
