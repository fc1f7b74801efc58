"""How long the audit, the snapshot and the backfill take on a long history."""

import json
import tempfile
from collections import defaultdict
from itertools import count
from pathlib import Path

import psycopg

from benchmarks.connect import DebeziumServer
from benchmarks.harness import ConfiguredPostgreSQL, Contender, Topic, sample_memory
from benchmarks.parts.relay import Backlog
from benchmarks.report import Result
from tests.servers import wait_until

EVENT_LOG = "midaz_streaming_eventlogentry"
JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"


class History:
    """A ledger with `transaction_count` transactions of two operations each."""

    def __init__(self, harness, transaction_count, recent_count, *, with_events, postgresql=None):
        self.harness = harness
        self.transaction_count = transaction_count
        self._source_numbers = count()
        creator = harness.start_contender("ours", postgresql and postgresql.create)
        self.database_name = creator.source
        # With its own topic, which keeps the timestamps that its records are given.
        self.owner = Contender(harness, "ours", creator.database_url, f"{creator.source}-history")
        harness.kafka.create_topic(self.owner.topic.name)
        self.owner("history.create_history", transaction_count, recent_count, with_events)
        creator.stop_process()
        self.owner.stop_process()

    def measure_command(self, *arguments, source=None):
        """Return the seconds, the peak megabytes and the output of a command in a new process."""
        source = source or self.owner.source
        process = Contender(self.harness, "ours", self.owner.database_url, source)
        process.wait_until_started()
        with sample_memory(process.process) as samples:
            seconds, output = process("commands.measure_command", *arguments)
        process.stop_process()
        return seconds, max(samples), output

    def measure_audit(self, expected_row_count, *arguments):
        seconds, megabytes, output = self.measure_command("streaming_audit", "--json", *arguments)
        report = json.loads(output)
        assert report["rows"] == expected_row_count, output
        assert not any(report["counts"].values()), output
        return seconds, megabytes

    def measure_backfill(self):
        """Publish every row under a new source, and return that source and the seconds."""
        source = f"{self.owner.source}{next(self._source_numbers)}"
        topic = Topic(self.harness.kafka, f"lerian.streaming.{source}")
        topic.create_topic()
        with psycopg.connect(self.owner.database_url) as database:
            database.execute(f"TRUNCATE {EVENT_LOG}")
        seconds, _, _ = self.measure_command("streaming_backfill", "--send", source=source)
        assert topic.count_records() == self.transaction_count
        return source, seconds

    def measure_entry_bytes(self):
        with psycopg.connect(self.owner.database_url) as database:
            [entry_bytes] = database.execute(
                f"SELECT pg_total_relation_size('{EVENT_LOG}') / COUNT(*) FROM {EVENT_LOG}"
            ).fetchone()
        return entry_bytes

    def measure_snapshot(self, source, worker_count):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "snapshot.jsonl")
            arguments = ("--output", str(path), "--workers", str(worker_count))
            seconds, _, _ = self.measure_command("streaming_snapshot", *arguments, source=source)
            with path.open("rb") as lines:
                event_count = sum(b"transaction.posted" in line for line in lines)
        assert event_count == self.transaction_count
        return seconds


def measure_audit(harness):
    small_size, recent_count = harness.select_size((100_000, 10_000), (2000, 1000))
    large_size = 10 * small_size
    small, large = (
        History(harness, size, recent_count, with_events=True) for size in (small_size, large_size)
    )
    small.measure_audit(small_size)
    seconds, _ = large.measure_audit(large_size)
    work = f"The first audit of {large_size:,} transactions, which imports the topic into the log"
    yield Result(work, " s", seconds)

    backlog = Backlog(harness)
    figures = defaultdict(list)
    for _ in range(harness.select_size(3, 1)):
        figures["drain rate"].append(small_size / backlog.measure_drain(small_size).command_seconds)
        for history in (small, large):
            size = history.transaction_count
            seconds, megabytes = history.measure_audit(size)
            figures["seconds", size].append(seconds)
            figures["megabytes"].append(megabytes)
            seconds, _ = history.measure_audit(recent_count, "--since", "1d")
            figures["recent", size].append(seconds * 1000)
    work = f"Auditing {large_size:,} transactions"
    rates = [large_size / seconds for seconds in figures["seconds", large_size]]
    yield Result(work, "/s", rates, "draining", figures["drain rate"], at_least=0.5)
    baseline = (f"{small_size:,}", figures["seconds", small_size])
    yield Result(work, " s", figures["seconds", large_size], *baseline, at_most=12)
    yield Result(
        "Peak memory in any of those audits", " MB", max(figures["megabytes"]), at_most=300
    )
    work = f"Auditing the last {recent_count:,} of {large_size:,} with `--since`"
    baseline = (f"of {small_size:,}", figures["recent", small_size])
    yield Result(work, " ms", figures["recent", large_size], *baseline, at_most=1.5)


def measure_timeline(harness):
    sizes = harness.select_size((10_000_000, 10_000), (10_000, 100))
    contenders = harness.start_contenders(["ours", "ours"])
    subjects = []
    for contender, entry_count in zip(contenders, sizes, strict=True):
        contender("timing.measure_with_delivery", "transactions.prepare_post", 1)
        subjects.append(contender("history.fill_event_log", entry_count))
    large_times, small_times = [], []
    for _ in range(5):
        for contender, subject, times in zip(
            contenders, subjects, (large_times, small_times), strict=True
        ):
            times.append(contender("history.measure_timeline", subject) * 1000)
    work = f"A subject's timeline, with {sizes[0]:,} log entries"
    yield Result(work, " ms", large_times, f"{sizes[1]:,}", small_times, at_most=2)


class DebeziumSnapshot:
    """Debezium's initial snapshot of the two tables of a `History`, as JSON without schemas."""

    def __init__(self, harness, postgresql, history):
        self.record_counts = {
            Topic(harness.kafka, f"snapshot.public.ledger_{table}"): history.transaction_count * n
            for table, n in (("transaction", 1), ("operation", 2))
        }
        for topic in self.record_counts:
            topic.create_topic()
        options = {
            "topic.prefix": "snapshot",
            "table.include.list": "public.ledger_transaction,public.ledger_operation",
            "snapshot.mode": "initial_only",
            "key.converter": JSON_CONVERTER,
            "key.converter.schemas.enable": "false",
            "value.converter": JSON_CONVERTER,
            "value.converter.schemas.enable": "false",
        }
        self.server = harness.enter_context(
            DebeziumServer(harness.kafka, postgresql, history.database_name, options)
        )
        self.snapshot_count = 1
        self._wait_for_snapshot()  # This one warms the JVM up.

    def measure_snapshot(self):
        """Return the seconds from the first record to the last, by the broker's clock."""
        self.server.call_api("DELETE", "offsets")
        self.server.call_api("PUT", "resume")
        self.snapshot_count += 1
        self._wait_for_snapshot()
        append_times = []
        for topic, record_count in self.record_counts.items():
            end_offset = topic.count_records()
            append_times += map(topic.read_append_time, (end_offset - record_count, end_offset - 1))
        return max(append_times) - min(append_times)

    def _wait_for_snapshot(self):
        def is_complete():
            return all(
                topic.count_records() == record_count * self.snapshot_count
                for topic, record_count in self.record_counts.items()
            )

        wait_until(is_complete, 300, 1)
        self.server.call_api("PUT", "stop")
        wait_until(lambda: not json.loads(self.server.call_api("GET", "status"))["tasks"], 60)


def measure_snapshot_and_backfill(harness):
    postgresql = harness.enter_context(ConfiguredPostgreSQL("wal_level=logical"))
    size = harness.select_size(150_000, 2000)
    history = History(harness, size, 0, with_events=False, postgresql=postgresql)
    peer = DebeziumSnapshot(harness, postgresql, history)
    rates = defaultdict(list)
    for _ in range(harness.select_size(2, 1)):
        rates["Debezium"].append(size / peer.measure_snapshot())
        source, seconds = history.measure_backfill()
        rates["backfill"].append(size / seconds)
        for worker_count in (1, 2):
            rates[worker_count].append(size / history.measure_snapshot(source, worker_count))
    baseline = ("Debezium", rates["Debezium"])
    yield Result("An event log entry, with its indexes", " bytes", history.measure_entry_bytes())
    yield Result(f"A snapshot of {size:,} transactions", "/s", rates[1], *baseline, at_least=0.7)
    yield Result("The same with `--workers 2`", "/s", rates[2], *baseline, at_least=1)
    yield Result(f"Backfilling {size:,}", "/s", rates["backfill"], *baseline, at_least=0.35)
