"""Starts contenders, each with its own process, database and topic."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from threading import Event, Thread

import psutil
import psycopg
from confluent_kafka import Consumer, Producer, TopicPartition

from tests import servers

_source_numbers = count()


class ConfiguredPostgreSQL(servers.PostgreSQL):
    """A server for one part, with options that would slow the other parts down."""

    def __init__(self, *options):
        super().__init__()
        self.options = options

    def build_command(self):
        return [*super().build_command(), *(f"--{option}" for option in self.options)]


class BenchmarkKafka(servers.Kafka):
    """A broker with the JVM's optimizing compiler, as in production."""

    jvm_options = ()


class DelayingProxy:
    """A loopback TCP proxy that adds `delay_seconds` to each round trip to PostgreSQL."""

    def __init__(self, postgresql, delay_seconds):
        self.postgresql = postgresql
        self.delay_seconds = delay_seconds
        self.listener = socket.create_server(("127.0.0.1", 0))
        Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def create_database(self, name):
        proxy_port = self.listener.getsockname()[1]
        return self.postgresql.create(name).replace(f":{self.postgresql.port}/", f":{proxy_port}/")

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server = socket.create_connection(("127.0.0.1", self.postgresql.port))
                for arguments in ((client, server, self.delay_seconds), (server, client, 0)):
                    Thread(target=self._forward_bytes, args=arguments, daemon=True).start()

    @staticmethod
    def _forward_bytes(source, destination, delay_seconds):
        with suppress(OSError), source:
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if delay_seconds:
                    time.sleep(delay_seconds)
                destination.sendall(data)
            destination.shutdown(socket.SHUT_WR)


@contextmanager
def sample_memory(process):
    """Yield a list that fills with the resident megabytes of `process` while the block runs."""
    sampled_process = psutil.Process(process.pid)
    finished = Event()
    samples = []

    def collect_samples():
        while not (samples and finished.wait(0.05)):
            samples.append(sampled_process.memory_info().rss / 1e6)

    sampler = Thread(target=collect_samples)
    sampler.start()
    try:
        yield samples
    finally:
        finished.set()
        sampler.join()


def read_cpu_seconds(processes):
    """Return the CPU time that `processes` and all their children have used."""
    total_seconds = 0
    for process in processes:
        parent = psutil.Process(process.pid)
        for member in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                times = member.cpu_times()
                total_seconds += times.user + times.system
                total_seconds += times.children_user + times.children_system
    return total_seconds


class Topic:
    """A topic of one partition, read from the broker."""

    def __init__(self, kafka, name):
        self.kafka = kafka
        self.name = name

    def create_topic(self):
        self.kafka.create_topic(self.name, config={"message.timestamp.type": "LogAppendTime"})

    def open_reader(self, **options):
        defaults = {
            "bootstrap.servers": self.kafka.address,
            "group.id": "reader",
            "enable.auto.commit": False,
        }
        return closing(Consumer(defaults | options))

    def get_end_offset(self, reader):
        _, end_offset = reader.get_watermark_offsets(TopicPartition(self.name, 0), timeout=30)
        return end_offset

    def count_records(self):
        with self.open_reader() as reader:
            return self.get_end_offset(reader)

    def read_append_time(self, offset):
        """Return the broker's time, in seconds, of the record at `offset`."""
        with self.open_reader(**{"fetch.wait.max.ms": 10}) as reader:
            reader.assign([TopicPartition(self.name, 0, offset)])
            _, milliseconds = reader.poll(30).timestamp()
        return milliseconds / 1000

    def measure_append_seconds(self, record_count):
        """Return the time from the first to the last of the newest `record_count` records."""
        end_offset = self.count_records()
        first_time = self.read_append_time(end_offset - record_count)
        return max(self.read_append_time(end_offset - 1) - first_time, 0.001)


class Contender:
    """A `benchmarks.worker` process with the settings that `name` selects."""

    def __init__(self, harness, name, database_url, source, **env):
        self.name = name
        self.source = source
        self.database_url = database_url
        self.topic = Topic(harness.kafka, f"lerian.streaming.{source}")
        inherited_env = {
            key: value for key, value in os.environ.items() if not key.startswith("STREAMING_")
        }
        self.env = inherited_env | {
            "DJANGO_SETTINGS_MODULE": "benchmarks.settings",
            "DATABASE_URL": database_url,
            "BENCH_CONTENDER": name,
            "BENCH_BROKERS": harness.kafka.address,
            "BENCH_SOURCE": source,
            **env,
        }
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker"],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        harness.callback(self.stop_process)

    def stop_process(self):
        """Let the process exit cleanly, so that it releases its lease."""
        with self.process:
            self.process.stdin.close()
            try:
                self.process.wait(60)
            finally:
                self.process.kill()

    def run_command(self, *arguments, **env):
        subprocess.run(
            [sys.executable, "-m", "django", *arguments],
            env=self.env | env,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def send_call(self, function_name, *arguments):
        """Start a function of `benchmarks.workloads`, named as `module.function`."""
        print(json.dumps([function_name, arguments]), file=self.process.stdin, flush=True)

    def receive_result(self):
        line = self.process.stdout.readline()
        assert line, f"The process of {self.name!r} has exited; its error is above."
        return json.loads(line)

    def __call__(self, function_name, *arguments):
        self.send_call(function_name, *arguments)
        return self.receive_result()

    def wait_until_started(self):
        self("commands.execute_sql", "SELECT 1")


def call_concurrently(contenders, function_name, *arguments):
    """Run one call in each of `contenders` at once, and return their results."""
    for contender in contenders:
        contender.send_call(function_name, *arguments)
    return [contender.receive_result() for contender in contenders]


class Harness(ExitStack):
    """Owns the processes and databases of one part."""

    def __init__(self, postgresql, kafka, quick=False):
        super().__init__()
        self.postgresql = postgresql
        self.kafka = kafka
        self.quick = quick

    def select_size(self, full_size, quick_size):
        return quick_size if self.quick else full_size

    def start_contender(self, name, create_database=None, **env):
        source = f"bench{next(_source_numbers)}"
        if create_database is None:
            create_database = self.postgresql.create
            self.callback(self._drop_database, source)
        contender = Contender(self, name, create_database(source), source, **env)
        contender.topic.create_topic()
        contender.run_command("migrate", "--run-syncdb")
        return contender

    def start_contenders(self, names, create_database=None, **env):
        with ThreadPoolExecutor(3) as pool:
            futures = [
                pool.submit(self.start_contender, name, create_database, **env) for name in names
            ]
        return [future.result() for future in futures]

    def start_sibling(self, contender, **env):
        """Start another process on the database and topic of `contender`."""
        return Contender(self, contender.name, contender.database_url, contender.source, **env)

    def _drop_database(self, name):
        """Drop it, because its vacuum and its checkpoint would run during the next part."""
        with psycopg.connect(self.postgresql.url("postgres"), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


def warm_up_broker(kafka):
    """Let the broker's JIT compiler run now, and not during the first contender's turn."""
    kafka.create_topic("warm-up")
    options = {"enable.idempotence": True, "compression.type": "lz4", "linger.ms": 0}
    producer = Producer({"bootstrap.servers": kafka.address, "log_level": 0, **options})
    with Topic(kafka, "warm-up").open_reader(**{"fetch.wait.max.ms": 10}) as reader:
        reader.assign([TopicPartition("warm-up", 0, 0)])
        for _ in range(20_000):
            producer.produce("warm-up", os.urandom(1000).hex(), "key", headers={"a": "b"})
            producer.flush()
            reader.poll(0)
