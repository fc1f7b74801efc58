"""Kafka Connect in standalone mode, with one Debezium connector for PostgreSQL."""

import json
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

from tests.servers.base import Server, fetch_jars, find_program

POM = Path(__file__).with_name("pom.xml")
BATCH_SIZE = 4096
STRING_CONVERTER = "org.apache.kafka.connect.storage.StringConverter"


def get_header_column(header):
    return header.replace("-", "_")


def build_router_options(headers=()):
    """Return the options of the outbox router, which copies a column into each of `headers`."""
    options = {
        "table.include.list": "public.outbox",
        "snapshot.mode": "no_data",
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
        "transforms.outbox.table.field.event.id": "ce_id",
        "transforms.outbox.route.topic.replacement": "${routedByValue}",
    }
    if headers:
        options["transforms.outbox.table.fields.additional.placement"] = ",".join(
            f"{get_header_column(header)}:header:{header}" for header in headers
        )
    return options


class DebeziumServer(Server):
    user = None

    def __init__(self, kafka, postgresql, database_name, connector_options):
        super().__init__()
        self.worker_options = {
            "bootstrap.servers": kafka.address,
            "listeners": f"http://127.0.0.1:{self.port}",
            "offset.storage.file.filename": "offsets",
            "offset.flush.interval.ms": 1000,
            "plugin.discovery": "service_load",
            "key.converter": STRING_CONVERTER,
            "value.converter": STRING_CONVERTER,
            "header.converter": STRING_CONVERTER,
            # The same as our producer's.
            "producer.acks": "all",
            "producer.enable.idempotence": "true",
            "producer.max.in.flight.requests.per.connection": 5,
            "producer.compression.type": "lz4",
            "producer.linger.ms": 5,
            "producer.batch.size": 1_048_576,
        }
        self.connector_options = {
            "name": "debezium",
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "plugin.name": "pgoutput",
            "database.hostname": "127.0.0.1",
            "database.port": postgresql.port,
            "database.user": "postgres",
            "database.dbname": database_name,
            "topic.prefix": "debezium",
            "publication.autocreate.mode": "filtered",
            "max.batch.size": BATCH_SIZE,
            "max.queue.size": 4 * BATCH_SIZE,
            "poll.interval.ms": 10,
            "extended.headers.enabled": "false",
            "statistics.metrics.enabled": "false",
            **connector_options,
        }

    def initialize_directory(self):
        for name, options in (
            ("worker", self.worker_options),
            ("connector", self.connector_options),
        ):
            lines = [f"{key}={value}\n" for key, value in options.items()]
            (self.directory / f"{name}.properties").write_text("".join(lines))

    def build_command(self):
        return [
            find_program("java", "a Java runtime, such as default-jre-headless"),
            *("-Xms256m", "-Xmx2g", "-XX:+UseG1GC"),  # As in Kafka's own start script.
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            *("-cp", fetch_jars("debezium", POM)),
            "org.apache.kafka.connect.cli.ConnectStandalone",
            *("worker.properties", "connector.properties"),
        ]

    def call_api(self, method, action):
        url = f"http://127.0.0.1:{self.port}/connectors/debezium/{action}"
        opener = build_opener(ProxyHandler({}))
        with opener.open(Request(url, method=method), timeout=60) as response:
            return response.read()

    def is_ready(self):
        try:
            tasks = json.loads(self.call_api("GET", "status"))["tasks"]
        except URLError, ConnectionError:
            return False
        assert not any(task["state"] == "FAILED" for task in tasks), tasks
        return bool(tasks)


def is_replicating(connection):
    return bool(connection.execute("SELECT 1 FROM pg_stat_replication").fetchone())
