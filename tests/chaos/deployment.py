"""The servers and processes of a run."""

from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import psycopg
from confluent_kafka import Consumer, TopicPartition

from tests import wire
from tests.chaos import checker
from tests.servers import wait_until

TOPIC = "lerian.streaming.ledger"
PROCESS_COUNTS = {"writer": 4, "relay": 2, "consumer": 2}


@dataclass
class ConsumerGroup:
    """A consuming service, whose name is also that of its database."""

    name: str
    arguments: list = field(default_factory=list)
    # The restores before its snapshot, whose undone changes it may never see.
    missed_restore_count: int = 0


class Deployment:
    """The ledger and its consumers have a database server each, as two services would."""

    def __init__(self, ledger_server, consumer_server, kafka, processes, transaction_count, rng):
        self.ledger_server = ledger_server
        self.consumer_server = consumer_server
        self.kafka = kafka
        self.processes = processes
        self.transaction_count = transaction_count
        self.rng = rng
        self.outage_file = consumer_server.directory / "outage"
        self.abandoned_timelines = []
        self.deleted_records = []  # What the topic held before it lost records.
        self.groups = {"consumer": ConsumerGroup("reports")}  # By the role of their processes.
        self.members = {}  # The running processes, by role.

    def create_databases(self):
        template = ConsumerGroup("template")
        self.consumer_server.create(template.name)
        migrations = [
            self.processes.start_command("migrate", "--run-syncdb"),
            self.start_consumer_command(template, "migrate", "--run-syncdb"),
        ]
        for process in migrations:
            process.wait_for_exit()
        with self.connect_to_ledger() as database:
            database.execute(checker.HISTORY_SQL)
            database.execute("CREATE SEQUENCE chaos_numbers")
            database.execute("CREATE TABLE chaos_limit AS SELECT 0 AS max_number")
        with self.connect_to_group(template) as database:
            database.execute(checker.HANDLED_SQL)
        self.consumer_server.create("reports", template=template.name)
        # With the outbox off, an audit can see back only to the topic's first event.
        self.processes.start_script("services.post('@0', '@1', 1)").wait_for_exit()

    def connect_to_ledger(self):
        return psycopg.connect(self.ledger_server.url("chaos"))

    def connect_to_group(self, group):
        return psycopg.connect(self.consumer_server.url(group.name))

    def query_value(self, sql, *params):
        with self.connect_to_ledger() as database:
            row = database.execute(sql, params).fetchone()
        return row[0] if row else None

    def start_all_processes(self):
        for role, process_count in PROCESS_COUNTS.items():
            self.members[role] = [self.start_process(role) for _ in range(process_count)]

    def start_process(self, role):
        if role == "writer":
            return self.start_writer("write_until_done", self.transaction_count)
        if role == "relay":
            return self.processes.start_command("streaming_relay")
        return self.start_consumer(self.groups[role])

    def start_writer(self, job, *arguments):
        seed = self.rng.randrange(1 << 30)
        return self.processes.start_python("-m", "tests.chaos.writer", job, seed, *arguments)

    def start_consumer(self, group, *arguments):
        command = ["streaming_consume", "--concurrency", "4", *group.arguments, *arguments]
        return self.start_consumer_command(group, *command)

    def start_consumer_command(self, group, *command):
        return self.processes.start_command(
            *command,
            DATABASE_URL=self.consumer_server.url(group.name),
            STREAMING_ENABLED="false",
            STREAMING_CLOUDEVENTS_SOURCE="reports",
            STREAMING_CONSUMER_GROUP=group.name,
            STREAMING_CONSUMER_APPS="ledger",
        )

    def replace_process(self, role, process):
        assert process.poll() in (None, 0), process.output
        process.kill()
        process.wait()
        self.members[role].remove(process)
        self.members[role].append(self.start_process(role))

    def stop_processes(self, roles):
        processes = [process for role in roles for process in self.members[role]]
        for process in processes:
            assert process.poll() is None, process.output
            process.terminate()
        for process in processes:
            process.wait(60)

    def get_last_number(self):
        return self.query_value("SELECT last_value FROM chaos_numbers")

    def set_write_limit(self, max_number):
        """Ration the writers, so that they have work during every fault."""
        self.query_value("UPDATE chaos_limit SET max_number = %s RETURNING 1", max_number)

    def wait_for_number(self, number):
        wait_until(lambda: self.get_last_number() >= number, 180, 0.1)

    def advance_writers(self, transaction_count):
        max_number = self.get_last_number() + transaction_count
        self.set_write_limit(max_number)
        self.wait_for_number(max_number)

    @contextmanager
    def suspend_writers(self):
        """Keep the writers between two numbers, and enter the block once the outbox is empty."""
        with self.connect_to_ledger() as database:
            database.execute("SELECT pg_advisory_lock(1)")
            database.commit()
            count_rows = "SELECT COUNT(*) FROM midaz_streaming_outboxevent"
            wait_until(lambda: not self.query_value(count_rows), 120, 0.2)
            yield

    def list_partitions(self):
        return [TopicPartition(TOPIC, index) for index in self.kafka.describe_partitions(TOPIC)]

    def open_client(self, group_name="checker"):
        options = {"bootstrap.servers": self.kafka.address, "group.id": group_name, "log_level": 0}
        return closing(Consumer(options))

    def read_committed_offsets(self, group):
        with self.open_client(group.name) as client:
            committed = client.committed(self.list_partitions(), 60)
        return {partition.partition: max(partition.offset, 0) for partition in committed}

    def read_topic(self):
        return wire.read_records(self.kafka.address, TOPIC)

    def read_all_records(self):
        return [*self.deleted_records, *self.read_topic()]

    def read_timelines(self):
        with self.connect_to_ledger() as database:
            return [*self.abandoned_timelines, checker.read_timeline(database)]
