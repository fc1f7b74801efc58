"""Draining a backlog, against Debezium's outbox router, which is the fastest peer."""

import psycopg

from benchmarks.connect import (
    DebeziumServer,
    build_router_options,
    get_header_column,
    is_replicating,
)
from benchmarks.harness import ConfiguredPostgreSQL, Topic, sample_memory
from benchmarks.parts.relay import Backlog
from benchmarks.report import Result
from tests import wire
from tests.servers import wait_until


class DebeziumBacklog:
    """The same rows as a backlog of ours, in a table and on a server that suit the router."""

    def __init__(self, harness, backlog):
        with psycopg.connect(backlog.client.database_url) as our_database:
            templates = our_database.execute(
                "SELECT partition_key, convert_from(body, 'UTF8'), headers::json FROM template "
                "ORDER BY id"
            ).fetchall()
        self.template_count = len(templates)
        _, _, first_headers = templates[0]
        self.header_names = list(first_headers)
        self.topic = Topic(harness.kafka, f"debezium.{backlog.client.source}")
        self.topic.create_topic()
        postgresql = harness.enter_context(ConfiguredPostgreSQL("wal_level=logical"))
        self.database = harness.enter_context(
            psycopg.connect(postgresql.create("debezium"), autocommit=True)
        )
        self.columns = ["aggregatetype", "aggregateid", "payload"]
        self.columns += map(get_header_column, self.header_names)
        definitions = ", ".join(f"{column} text NOT NULL" for column in self.columns)
        for table in ("template", "outbox"):
            self.database.execute(f"CREATE TABLE {table} (id bigserial PRIMARY KEY, {definitions})")
        placeholders = ", ".join(["%s"] * len(self.columns))
        self.database.cursor().executemany(
            f"INSERT INTO template ({', '.join(self.columns)}) VALUES ({placeholders})",
            [
                (self.topic.name, key, body, *map(headers.get, self.header_names))
                for key, body, headers in templates
            ],
        )
        options = build_router_options(self.header_names)
        self.server = harness.enter_context(
            DebeziumServer(harness.kafka, postgresql, "debezium", options)
        )
        wait_until(lambda: is_replicating(self.database), 90)

    def measure_drain(self, row_count):
        """Stop the connector but not its JVM, fill, and resume. Return seconds and megabytes."""
        self._stop_connector()
        self._fill_outbox(row_count)
        with self.topic.open_reader() as reader, sample_memory(self.server.process) as samples:
            end_offset = self.topic.get_end_offset(reader) + row_count
            self.server.call_api("PUT", "resume")
            wait_until(lambda: self.topic.get_end_offset(reader) >= end_offset, 300, 0.25)
        self._stop_connector()  # So that it uses no CPU during our turn.
        assert self.topic.count_records() == end_offset
        return self.topic.measure_append_seconds(row_count), max(samples)

    def _stop_connector(self):
        self.server.call_api("PUT", "stop")
        wait_until(lambda: not is_replicating(self.database), 90)

    def _fill_outbox(self, row_count):
        self.database.execute("TRUNCATE outbox")
        columns = ", ".join(self.columns)
        for copy_index, copied_count in enumerate(range(0, row_count, self.template_count)):
            selected = columns.replace("ce_id", f"SUBSTR(ce_id, 1, 28) || '{copy_index:08x}'")
            self.database.execute(
                f"INSERT INTO outbox ({columns}) "
                f"SELECT {selected} FROM template ORDER BY id LIMIT {row_count - copied_count}"
            )
        self.database.execute("CHECKPOINT")


def _summarize_records(topic, header_names):
    """Leave out the headers that only one side adds: the router's `id` and our `ce-sequence`."""
    return {
        record.id: (record.key, hash(record.value), *map(record.headers.get, header_names))
        for record in wire.read_records(topic.kafka.address, topic.name)
    }


def _check_records_are_equal(backlog, peer, row_count):
    backlog.measure_drain(row_count)
    peer.measure_drain(row_count)
    our_records = _summarize_records(backlog.topic, peer.header_names)
    assert len(our_records) == row_count
    assert our_records == _summarize_records(peer.topic, peer.header_names), "the records differ"


def measure_drain_against_debezium(harness):
    backlog = Backlog(harness)
    peer = DebeziumBacklog(harness, backlog)
    compared_count, row_count = harness.select_size((50_000, 300_000), (2000, 10_000))
    _check_records_are_equal(backlog, peer, compared_count)
    peer.measure_drain(row_count // 2)  # The JIT compiler is busy until about here.
    our_rates, our_megabytes, peer_rates, peer_megabytes = [], [], [], []
    for _ in range(harness.select_size(3, 1)):
        result = backlog.measure_drain(row_count)
        our_rates.append(row_count / result.append_seconds)
        our_megabytes.append(result.peak_megabytes)
        seconds, megabytes = peer.measure_drain(row_count)
        peer_rates.append(row_count / seconds)
        peer_megabytes.append(megabytes)
    work = f"Draining {row_count:,}, first record to last"
    yield Result(work, "/s", our_rates, "Debezium", peer_rates, at_least=0.75)
    yield Result("Memory during that drain", " MB", our_megabytes, "Debezium", peer_megabytes)
    yield Result("Our peak memory in any of those rounds", " MB", max(our_megabytes), at_most=100)
