import json
from textwrap import dedent
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from confluent_kafka import Consumer, TopicPartition

from midaz_streaming.consumer.registry import registry
from tests import wire
from tests.apps.shop.models import Effect
from tests.conftest import Stream
from tests.support import run_command


class Service:
    """A consuming service, and two producers for it to read."""

    def __init__(self, kafka, stream, processes, log):
        self.kafka, self.stream, self.processes, self.log = kafka, stream, processes, log
        self.ledger, self.lender = Stream(kafka), Stream(kafka)
        self.group = f"{stream.source}-group"
        log.touch()
        processes.env |= {
            "STREAMING_ENABLED": "false",
            "STREAMING_CONSUMER_GROUP": self.group,
            "STREAMING_CONSUMER_APPS": f"{self.ledger.source}, {self.lender.source},",
            "STREAMING_CONSUMER_RETRY_BACKOFF_INITIAL_MS": "10",
            "HANDLER_LOG": str(log),
        }

    def create_topics(self, partitions=1, config=None):
        for producer in (self.ledger, self.lender):
            self.kafka.create_topic(producer.topic, partitions, config)

    def build_record(self, *arguments, **changes):
        return wire.build_midaz_record(self.ledger.source, *arguments, **changes)

    def write_records(self, *records):
        wire.write_records(self.kafka.address, records)

    def start_consumer(self, *arguments, **env):
        return self.processes.start_command("streaming_consume", *arguments, **env)

    def run_consumer(self, *arguments, **env):
        return self.start_consumer("--idle-exit", "0.7", *arguments, **env).wait_for_exit()

    def start_script(self, code, *arguments, **env):
        """Start a consumer in a script that first runs `code`."""
        call = f"call_command('streaming_consume', *{arguments!r})"
        start = f"from django.core.management import call_command; {call}"
        return self.processes.start_script(f"{dedent(code)}\n{start}", **env)

    def read_status(self):
        process = self.processes.start_command("streaming_status", "--json")
        process.wait(60)
        return json.JSONDecoder().raw_decode(process.output[process.output.index("{\n") :])[0]

    @property
    def effects(self):
        """The ids of the events whose handlers committed, in order."""
        return [
            name.split()[2] for name in Effect.objects.order_by("id").values_list("name", flat=True)
        ]

    @property
    def calls(self):
        return self.log.read_text().splitlines()

    @property
    def dead_letters(self):
        return self.stream.read(".dlq")

    @property
    def error_messages(self):
        return {
            letter.id: letter.headers["x-lerian-dlq-error-message"] for letter in self.dead_letters
        }

    def read_committed_offset(self, partitions=1):
        consumer = Consumer({"bootstrap.servers": self.kafka.address, "group.id": self.group})
        offsets = consumer.committed(
            [TopicPartition(self.ledger.topic, number) for number in range(partitions)], 10
        )
        consumer.close()
        return sum(max(0, partition.offset) for partition in offsets)


@pytest.fixture
def service(kafka, stream, processes, tmp_path):
    return Service(kafka, stream, processes, tmp_path / "calls.log")


@pytest.fixture
def handler(monkeypatch):
    """The `@handler` decorator, with no handler registered until the test ends."""
    monkeypatch.setattr(registry, "handlers", [])
    yield registry.handler
    registry._match_cached.cache_clear()


@pytest.fixture
def local_service(service, handler, configure):
    """A service whose commands run in the test's process, and dead-letter without a retry."""
    service.kafka.create_topic(service.ledger.topic)
    configure(
        STREAMING_BROKERS=service.kafka.address,
        STREAMING_CLOUDEVENTS_SOURCE=service.stream.source,
        STREAMING_CONSUMER_GROUP=service.group,
        STREAMING_CONSUMER_APPS=service.ledger.source,
        STREAMING_CONSUMER_RETRY_BUDGET=0,
    )
    return service


def run_local_consumer(*arguments):
    return run_command("streaming_consume", "--idle-exit=0.1", *arguments)


def get_health_status(port):
    try:
        with urlopen(f"http://127.0.0.1:{port}/healthz") as response:
            return response.status
    except HTTPError as error:
        with error:
            return error.code
