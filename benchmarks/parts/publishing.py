"""What publishing adds to the write of a transaction."""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from statistics import median

from benchmarks.harness import DelayingProxy, call_concurrently
from benchmarks.report import Result
from benchmarks.rounds import (
    MICROSECONDS,
    PEERS,
    PEERS_FROM_MEMORY,
    SINGLE_WRITE,
    compare_added_times,
    compute_added_times,
    rotate_order,
    run_rounds,
    start_warm_contenders,
    warm_up_contenders,
)
from tests import wire
from tests.servers import MariaDB, MySQL, PgBouncer

CONTENDERS = ("none", "ours", *PEERS)
POST = "transactions.prepare_post"


def measure_writes(harness):
    names = [*CONTENDERS, "on_commit", *PEERS_FROM_MEMORY]
    *contenders, first_from_memory, second_from_memory = start_warm_contenders(harness, names)
    none, ours, *_ = contenders
    [peer_payload] = ours("transactions.create_sample_payloads", 1)
    assert wire.read_records(harness.kafka.address, ours.topic.name)[-1].data == peer_payload

    times = run_rounds(harness, contenders, POST, write_count=30, turn_count=5, round_count=7)
    yield Result("One write with no app, for scale", " µs", times["none"])
    yield compare_added_times("Added to one write", times, PEERS, at_most=0.5)
    yield compare_added_times("Added to one write", times, ["on_commit"], at_most=1.0)
    contenders = [none, ours, first_from_memory, second_from_memory]
    times = run_rounds(
        harness, contenders, POST, write_count=300, turn_count=1, include_delivery=True
    )
    yield compare_added_times("Added per delivered event", times, PEERS_FROM_MEMORY, at_most=0.5)


def measure_small_model_writes(harness):
    write = "small.prepare_payment"
    contenders = harness.start_contenders(CONTENDERS, BENCH_SMALL_MODELS="1")
    warm_up_contenders(harness, contenders, write)
    times = run_rounds(harness, contenders, write, write_count=30, turn_count=5)
    yield compare_added_times("Added to one write of a small model", times, PEERS, at_most=0.5)


def measure_writes_with_network_latency(harness):
    proxy = harness.enter_context(closing(DelayingProxy(harness.postgresql, 0.001)))
    contenders = start_warm_contenders(harness, CONTENDERS, proxy.create_database)
    times = run_rounds(harness, contenders, POST, write_count=15, turn_count=2)
    work = "Added to one write, 1 ms from the database"
    yield compare_added_times(work, times, PEERS, at_most=0.67)


def measure_default_paths(harness):
    """Measure the paths that a project takes before it tunes anything."""
    contenders = start_warm_contenders(harness, CONTENDERS)
    write = "transactions.prepare_post_and_disconnect"
    times = run_rounds(harness, contenders, write, write_count=15, turn_count=4)
    yield compare_added_times("Added to one write on a new connection", times, PEERS, at_most=1)
    write = "transactions.prepare_custom_event"
    times = run_rounds(harness, contenders, write, write_count=40, turn_count=4)
    yield compare_added_times("Added to `publish()`", times, PEERS, at_most=1)


def measure_autocommit_writes(harness):
    """Here a peer's event is a separate commit, so a crash before it loses the event."""
    names = [*CONTENDERS, *PEERS_FROM_MEMORY]
    none, ours, *peers = start_warm_contenders(harness, names, BENCH_PERSISTENT_CONNECTIONS="1")
    write = "transactions.prepare_post_in_autocommit"
    times = run_rounds(harness, [none, ours, *peers[:2]], write)
    yield compare_added_times("Added to an autocommit write in a request", times, PEERS)
    contenders = [none, ours, *peers[2:]]
    times = run_rounds(
        harness, contenders, write, write_count=150, turn_count=1, include_delivery=True
    )
    yield compare_added_times("Added per delivered event, in autocommit", times, PEERS_FROM_MEMORY)
    records = wire.read_records(harness.kafka.address, ours.topic.name)
    assert {len(record.data["operations"]) for record in records} == {2}


def measure_tenant_writes(harness):
    contenders = harness.start_contenders(CONTENDERS, BENCH_TENANTS="1")
    call_concurrently(contenders, "commands.enter_new_tenant", "acme")
    _, ours, *_ = warm_up_contenders(harness, contenders)
    times = run_rounds(harness, contenders, POST, turn_count=4)
    yield compare_added_times("Added to one write under django-tenants", times, PEERS)
    records = wire.read_records(harness.kafka.address, ours.topic.name)
    assert {record.headers["ce-tenantid"] for record in records} == {"acme"}


def measure_unpublished_writes(harness):
    none, disabled, ours = start_warm_contenders(harness, ["none", "disabled", "ours"])
    for work, contender, write in (
        ("A write when disabled", disabled, POST),
        ("A write to an untracked model", ours, "transactions.prepare_untracked_save"),
    ):
        assert contender("timing.count_statements", write) == none("timing.count_statements", write)
        sizes = {"write_count": 10, "turn_count": 30, "round_count": 7}
        times = run_rounds(harness, [none, contender], write, events_per_write=0, **sizes)
        yield Result(work, " µs", times[contender.name], "no app", times["none"], at_most=1.02)


def measure_bulk_writes(harness):
    """A peer runs the same statements for each event of any batch, so its batches are small."""
    none, ours, *peers = start_warm_contenders(harness, CONTENDERS)
    our_size, peer_size = harness.select_size((10_000, 300), (200, 10))
    for method, write in (
        ("`bulk_create`", "transactions.prepare_bulk_create"),
        ("`update()`", "transactions.prepare_bulk_update"),
    ):
        costs = defaultdict(list)
        for turn in range(harness.select_size(5, 1)):
            for size, group in ((our_size, [ours]), (peer_size, peers)):
                contenders = rotate_order([none, *group], turn)
                times = run_rounds(
                    harness, contenders, write, size, events_per_write=size, **SINGLE_WRITE
                )
                for contender in group:
                    costs[contender.name] += compute_added_times(times, contender.name, size)
        baseline = min(PEERS, key=lambda name: median(costs[name]))
        work = f"Added per event, {method} of {our_size:,}"
        yield Result(work, " µs", costs["ours"], baseline, costs[baseline], at_most=0.1)


def measure_watched_writes(harness):
    """Compare raw SQL inside `watch()` with the same change by `update()`."""
    [ours] = start_warm_contenders(harness, ["ours"])
    for size in harness.select_size((1, 10_000), (1, 200)):
        times = defaultdict(list)
        writes = ["transactions.prepare_watched_sql", "transactions.prepare_update_by_keys"]
        for turn in range(harness.select_size(3, 1)):
            for write in rotate_order(writes, turn):
                write_count = harness.select_size(50, 2) if size == 1 else 1
                initial_count = ours.topic.count_records()
                seconds, _ = ours("timing.measure_with_delivery", write, write_count, size)
                assert ours.topic.count_records() - initial_count == write_count * size
                times[write].append(median(seconds) * MICROSECONDS / size)
        work = f"Approving {size:,} by SQL in `watch()`, for each"
        yield Result(work, " µs", times[writes[0]], "by `update()`", times[writes[1]])


def measure_other_writes(harness):
    *contenders, relations = start_warm_contenders(harness, [*CONTENDERS, "relations"])
    for description, write in (
        ("a commit by `save()`", "transactions.prepare_commit_by_save"),
        ("a commit by `update()`", "transactions.prepare_commit_by_update"),
        ("a reversal", "transactions.prepare_reversal"),
    ):
        times = run_rounds(harness, contenders, write, turn_count=2)
        yield compare_added_times(f"Added to {description}", times, PEERS)
    times = run_rounds(harness, [*contenders, relations], POST, turn_count=2)
    work = "Added with a mapping across relations"
    yield compare_added_times(work, times, PEERS, ours="relations")
    write = "transactions.prepare_pending_post"
    times = run_rounds(harness, contenders[:2], write, events_per_write=0)
    work = "Added to a new pending row, which publishes nothing"
    yield Result(work, " µs", compute_added_times(times, "ours"))

    size = harness.select_size(1000, 10)
    write = "transactions.prepare_many_operations"
    times = run_rounds(harness, contenders, write, size, write_count=1, turn_count=2)
    yield compare_added_times(f"Added to a transaction with {size:,} operations", times, PEERS)

    size = harness.select_size(300, 10)
    options = SINGLE_WRITE | {"round_count": 3, "events_per_write": size}
    times = run_rounds(harness, contenders, "transactions.prepare_many_saves", size, **options)
    yield compare_added_times(f"Added to each of {size} saves in one `atomic`", times, PEERS, size)
    write = "transactions.prepare_events_of_one_subject"
    times = run_rounds(harness, contenders, write, size, include_delivery=True, **options)
    work = f"Delivering each of {size} events on one subject"
    yield compare_added_times(work, times, PEERS, size)

    times = _measure_concurrent_writers(harness, contenders, 4)
    yield compare_added_times("Added with four writers at once", times, PEERS)


def _measure_concurrent_writers(harness, contenders, writer_count):
    groups = [
        [contender, *(harness.start_sibling(contender) for _ in range(writer_count - 1))]
        for contender in contenders
    ]
    times = defaultdict(list)
    write_count = harness.select_size(40, 3)
    for turn in range(1 + harness.select_size(5, 2)):
        for writers in rotate_order(groups, turn):
            name = writers[0].name
            results = call_concurrently(writers, "timing.measure_writes", POST, write_count)
            if turn > 0:  # The first turn is a warm-up.
                all_seconds = [seconds for result in results for seconds in result]
                times[name].append(median(all_seconds) * MICROSECONDS)
            if name == "ours":
                call_concurrently(writers, "timing.measure_delivery")
    return times


def iter_other_databases(harness):
    """Yield the name of each vendor other than PostgreSQL, and its `create_database`."""
    directory = harness.enter_context(tempfile.TemporaryDirectory())
    yield "SQLite", lambda name: f"sqlite:///{directory}/{name}"
    yield "MariaDB", harness.enter_context(MariaDB()).create
    yield "MySQL", harness.enter_context(MySQL()).create


def measure_other_databases(harness):
    for vendor, create_database in iter_other_databases(harness):
        # reliable-outbox runs only on PostgreSQL.
        contenders = start_warm_contenders(harness, ["none", "ours", "jaiminho"], create_database)
        times = run_rounds(harness, contenders, POST, turn_count=2)
        yield compare_added_times(f"Added to one write on {vendor}", times, ["jaiminho"])
    pgbouncer = harness.enter_context(PgBouncer(harness.postgresql))
    contenders = start_warm_contenders(harness, CONTENDERS, pgbouncer.create)
    times = run_rounds(harness, contenders, POST, turn_count=2)
    yield compare_added_times("Added to one write behind PgBouncer", times, PEERS)


def measure_startup(harness):
    contenders = harness.start_contenders(["none", "disabled", "ours"])
    seconds = contenders[-1]("commands.measure_manifest_view")
    yield Result(
        "Serving the manifest, through Django's test client", " µs", seconds * MICROSECONDS
    )
    times = defaultdict(list)
    # Only a peer installs sentry_sdk here, and a project that uses it imports it in any case.
    script = "import sys, django; sys.modules['sentry_sdk'] = None; django.setup()"
    command = [sys.executable, "-c", script]
    for turn in range(harness.select_size(15, 1)):
        for contender in rotate_order(contenders, turn):
            started_at = time.perf_counter()
            subprocess.run(command, env=contender.env, check=True)
            times[contender.name].append((time.perf_counter() - started_at) * 1000)
    baseline = ("no app", times["none"])
    yield Result("Start-up, disabled", " ms", times["disabled"], *baseline, at_most=1.05)
    yield Result("Start-up, enabled", " ms", times["ours"], *baseline)
