"""How fast events leave the outbox, and what waiting events cost."""

import socket
import time
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import psycopg

from benchmarks.harness import ConfiguredPostgreSQL, call_concurrently, sample_memory
from benchmarks.parts.publishing import POST, iter_other_databases
from benchmarks.report import Result
from benchmarks.rounds import PEERS, run_rounds, start_warm_contenders, warm_up_contenders
from tests.servers import wait_until

DAY_SECONDS = 86_400


class DrainResult(NamedTuple):
    command_seconds: float  # The whole command, including the time to connect.
    append_seconds: float  # From the first record that the broker appended to the last.
    peak_megabytes: float


class Backlog:
    """An outbox of ours that no process polls until `measure_drain` starts one."""

    def __init__(self, harness, create_database=None):
        self.harness = harness
        with socket.create_server(("127.0.0.1", 0)) as unresponsive_broker:
            brokers = f"127.0.0.1:{unresponsive_broker.getsockname()[1]}"
            writer = harness.start_contender("ours", create_database, BENCH_BROKERS=brokers)
            writer("backlog.create_template_rows")
            writer.stop_process()
        # A process without the app, which only runs SQL.
        self.client = harness.start_sibling(writer, BENCH_CONTENDER="none")
        self.topic = writer.topic

    def fill_outbox(
        self, row_count, *, delay_seconds=-3600, single_ordering_key=False, first_parked=False
    ):
        self.client(
            "backlog.fill_outbox", row_count, delay_seconds, single_ordering_key, first_parked
        )

    def start_process(self):
        return self.harness.start_sibling(self.client)

    def measure_drain(self, row_count, **options):
        """Fill the outbox, and drain it with a new process."""
        relay = self.start_process()
        initial_count = self.topic.count_records()
        initial_entry_count = self.client("backlog.count_log_entries")
        self.fill_outbox(row_count, **options)
        relay.wait_until_started()
        with sample_memory(relay.process) as samples:
            seconds, _ = relay("commands.measure_command", "streaming_relay", "--once")
        relay.stop_process()
        assert self.topic.count_records() - initial_count == row_count
        assert self.client("backlog.count_rows") == 0
        assert self.client("backlog.count_log_entries") - initial_entry_count == row_count
        return DrainResult(seconds, self.topic.measure_append_seconds(row_count), max(samples))


def measure_drain(harness):
    yield _compare_drain_rates(harness, "PostgreSQL", (100_000, 1000), PEERS, at_least=30)
    for vendor, create_database in iter_other_databases(harness):
        yield _compare_drain_rates(
            harness, vendor, (30_000, 300), ["jaiminho"], create_database, at_least=10
        )


def _compare_drain_rates(harness, vendor, sizes, peer_names, create_database=None, **target):
    backlog = Backlog(harness, create_database)
    peers = start_warm_contenders(harness, peer_names, create_database)
    our_size, peer_size = harness.select_size(sizes, (2000, 10))
    rates = defaultdict(list)
    for _ in range(harness.select_size(3, 1)):
        rates["ours"].append(our_size / backlog.measure_drain(our_size).command_seconds)
        for peer in peers:
            initial_count = peer.topic.count_records()
            write = "transactions.prepare_peer_backlog"
            _, seconds = peer("timing.measure_with_delivery", write, 1, peer_size)
            assert peer.topic.count_records() - initial_count == peer_size
            rates[peer.name].append(peer_size / seconds)
    baseline = max(peer_names, key=lambda name: median(rates[name]))
    work = f"Draining {our_size:,} on {vendor}"
    return Result(work, "/s", rates["ours"], baseline, rates[baseline], **target)


def measure_scaling(harness):
    backlog = Backlog(harness)
    for description, small_size, options in (
        ("events", harness.select_size(30_000, 2000), {}),
        ("events of one subject", harness.select_size(1000, 30), {"single_ordering_key": True}),
    ):
        large_size = 10 * small_size
        times, megabytes = defaultdict(list), defaultdict(list)
        for _ in range(harness.select_size(3, 1)):
            for size in (small_size, large_size):
                result = backlog.measure_drain(size, **options)
                times[size].append(result.command_seconds * 1000)
                megabytes[size].append(result.peak_megabytes)
        events, baseline = f"{large_size:,} {description}", f"{small_size:,}"
        work = f"Draining {events}"
        yield Result(work, " ms", times[large_size], baseline, times[small_size], at_most=12)
        work = f"Memory while draining {events}"
        yield Result(work, " MB", megabytes[large_size], baseline, megabytes[small_size])

    row_count = harness.select_size(300_000, 2000)
    backlog.fill_outbox(row_count, delay_seconds=DAY_SECONDS)
    backlogged = backlog.start_process()
    backlogged.name = "backlogged"
    contenders = warm_up_contenders(harness, [harness.start_contender("ours"), backlogged])
    times = run_rounds(harness, contenders, POST)
    work = f"A write with {row_count:,} rows waiting"
    yield Result(work, " µs", times["backlogged"], "empty outbox", times["ours"])


def measure_idle_processes(harness):
    """Count at the database, which sees every statement of every thread."""
    options = "shared_preload_libraries=pg_stat_statements"
    server = harness.enter_context(ConfiguredPostgreSQL(options))
    backlog = Backlog(harness, server.create)
    process_count, row_count = harness.select_size((50, 300_000), (3, 2000))
    backlog.fill_outbox(0)
    processes = [backlog.start_process() for _ in range(process_count)]
    write = "transactions.prepare_post_in_autocommit"
    call_concurrently(processes, "timing.measure_with_delivery", write, 1)
    monitor = harness.enter_context(psycopg.connect(server.url("postgres"), autocommit=True))
    monitor.execute("CREATE EXTENSION pg_stat_statements")

    def measure_queries(outbox_description):
        seconds = harness.select_size(8, 2)
        time.sleep(2)
        monitor.execute("SELECT pg_stat_statements_reset()")
        time.sleep(seconds)
        query_count, milliseconds = monitor.execute(
            "SELECT SUM(calls)::float, SUM(total_exec_time) FROM pg_stat_statements "
            "JOIN pg_database ON dbid = oid WHERE datname = %s",
            [backlog.client.source],
        ).fetchone()
        work = f"Queries of each of {process_count} idle processes, {outbox_description}"
        yield Result(work, "/s", query_count / process_count / seconds, at_most=1.2)
        yield Result("The database's time for one", " µs", milliseconds * 1000 / query_count)

    yield from measure_queries("empty outbox")
    initial_count = backlog.topic.count_records()
    backlog.fill_outbox(row_count, single_ordering_key=True, first_parked=True)
    started_at = time.monotonic()
    wait_until(lambda: not backlog.client("backlog.has_available_rows"), 120, 0.5)
    rows = f"{row_count:,} rows behind a parked one"
    yield Result(f"Blocking {rows}", " s", time.monotonic() - started_at)
    yield from measure_queries(rows)
    assert backlog.topic.count_records() == initial_count
    assert backlog.client("backlog.count_rows") == row_count + 1
    for contender in processes:
        contender.process.stdin.close()  # So that they exit concurrently.
