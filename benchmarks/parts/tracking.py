"""What `track()` adds to the writes of an entity and of its related rows."""

from collections import defaultdict

from benchmarks.harness import read_cpu_seconds, sample_memory
from benchmarks.report import Result
from benchmarks.rounds import (
    HISTORY_LIBRARIES,
    MICROSECONDS,
    SINGLE_WRITE,
    compare_added_times,
    compute_added_times,
    rotate_order,
    run_rounds,
)
from tests import wire

FROM_MEMORY = "jaiminho from memory"
# No peer sees `update()`, so each changes its rows by the fastest method that it does see.
BULK_WRITES = {
    FROM_MEMORY: "accounts.prepare_saves",
    "auditlog": "accounts.prepare_saves",
    "simple-history": "accounts.prepare_bulk_update",
}
SINGLE_ROW_WRITES = {
    "creating an account": ["accounts.prepare_create"],
    "updating an account by `save()`": ["accounts.prepare_saves", 1],
}


def measure_entity_writes(harness):
    contenders = harness.start_contenders(["none", "ours", "jaiminho", *BULK_WRITES])
    none, ours, _, from_memory, *history_libraries = contenders
    peer_payloads = ours("accounts.create_sample_payloads")
    records = wire.read_records(harness.kafka.address, ours.topic.name)
    assert [record.data for record in records] == peer_payloads

    for description, write in SINGLE_ROW_WRITES.items():
        run_rounds(harness, contenders, *write, turn_count=1, round_count=1)  # A warm-up.
        times = run_rounds(harness, contenders, *write)
        work = f"Added to {description}"
        yield compare_added_times(work, times, ["jaiminho"], at_most=0.5)
        yield compare_added_times(work, times, [FROM_MEMORY])
        yield compare_added_times(work, times, HISTORY_LIBRARIES)
    yield from _measure_bulk_updates(harness, none, ours, [from_memory, *history_libraries])
    _check_history_tables(from_memory, *history_libraries)
    yield from _measure_total_cpu(harness, [none, ours, from_memory])
    for contender in contenders:
        contender.stop_process()
    yield from _measure_deletes(harness, none, ours)


def _check_history_tables(jaiminho, auditlog, simple_history):
    """They made the same writes as jaiminho, so they must hold a row for each of its events."""
    for contender, table in (
        (auditlog, "auditlog_logentry"),
        (simple_history, "histories_historicalaccount"),
    ):
        [[row_count]] = contender("commands.execute_sql", f"SELECT count(*) FROM {table}")
        assert row_count == jaiminho.topic.count_records()


def _measure_total_cpu(harness, contenders):
    """Count the CPU time of the writer, its relay, PostgreSQL and Kafka, until delivery."""
    write_count = harness.select_size(600, 5)
    for description, (write, *arguments) in SINGLE_ROW_WRITES.items():
        times = defaultdict(list)
        for turn in range(harness.select_size(3, 1)):
            for contender in rotate_order(contenders, turn):
                contender("commands.execute_sql", "TRUNCATE ledger_account")
                processes = [contender.process, harness.postgresql.process, harness.kafka.process]
                initial_seconds = read_cpu_seconds(processes)
                contender("timing.measure_with_delivery", write, write_count, *arguments)
                seconds = read_cpu_seconds(processes) - initial_seconds
                times[contender.name].append(seconds / write_count * MICROSECONDS)
        work = f"CPU of all processes added to {description}"
        yield compare_added_times(work, times, [FROM_MEMORY], at_most=0.5)


def _measure_bulk_updates(harness, none, ours, peers):
    """A peer is charged only what it adds to its own method, which is slower than `update()`."""
    our_size, peer_size = harness.select_size((10_000, 500), (200, 10))
    cases = [(ours, "accounts.prepare_update", our_size)]
    cases += [(peer, BULK_WRITES[peer.name], peer_size) for peer in peers]
    costs = defaultdict(list)
    for turn in range(harness.select_size(3, 1)):
        for contender, write, size in rotate_order(cases, turn):
            pair = rotate_order([none, contender], turn)
            times = run_rounds(harness, pair, write, size, events_per_write=size, **SINGLE_WRITE)
            costs[contender.name] += compute_added_times(times, contender.name, size)
    work = f"Added per account, `update()` of {our_size:,}"
    for name in BULK_WRITES:
        target = 0.5 if name == FROM_MEMORY else 1.0
        yield Result(work, " µs", costs["ours"], name, costs[name], at_most=target)


def _measure_deletes(harness, none, ours):
    small_size = harness.select_size(10_000, 200)
    large_size = 10 * small_size
    small_time, _ = _measure_delete(harness, ours, small_size)
    large_time, our_megabytes = _measure_delete(harness, ours, large_size)
    _, django_megabytes = _measure_delete(harness, none, large_size)
    rows = f"{large_size:,} accounts"
    yield Result(f"Deleting {rows}", " ms", large_time, f"{small_size:,}", small_time, at_most=12)
    yield Result(f"Memory for Django to load and delete {rows}", " MB", django_megabytes)
    yield Result("Memory that we add to that", " MB", our_megabytes - django_megabytes, at_most=100)


def _measure_delete(harness, contender, row_count):
    """Return milliseconds and added megabytes, in a new process, which has no freed memory."""
    process = harness.start_sibling(contender)
    process("accounts.connect_delete_receiver")
    call = ("timing.measure_with_delivery", "accounts.prepare_delete", 1)
    process(*call, 10)
    initial_count = process.topic.count_records()
    with sample_memory(process.process) as samples:
        [seconds], _ = process(*call, row_count)
    process.stop_process()
    expected_count = row_count if contender.name == "ours" else 0
    assert process.topic.count_records() - initial_count == expected_count
    return seconds * 1000, max(samples) - samples[0]


def measure_related_changes(harness):
    """Compare the write of a line that an invoice's payload lists with that of the invoice."""
    contenders = harness.start_contenders(["none", "ours"], BENCH_SMALL_MODELS="1")
    added_times = defaultdict(list)
    for turn in range(1 + harness.select_size(7, 1)):
        for write in rotate_order(["small.prepare_invoice_save", "small.prepare_line_save"], turn):
            times = run_rounds(harness, contenders, write, round_count=1)
            if turn > 0:  # The first turn is a warm-up.
                added_times[write] += compute_added_times(times, "ours")
    yield Result(
        "Added to saving a listed child row",
        " µs",
        added_times["small.prepare_line_save"],
        "saving its parent",
        added_times["small.prepare_invoice_save"],
        at_most=1.3,
    )
    invoice_count = harness.select_size(1000, 10)
    call = ("timing.count_statements", "small.prepare_line_bulk_create", invoice_count, 10)
    none, ours = contenders
    work = f"Statements of a `bulk_create` of {10 * invoice_count:,} lines, ten for each parent"
    yield Result(work, "", ours(*call), "no app", none(*call))
