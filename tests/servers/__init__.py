"""Real servers on free loopback ports, for the tests, the chaos run and the benchmarks."""

from tests.servers.base import MissingProgramError, find_free_port, wait_until
from tests.servers.databases import MariaDB, MySQL, PgBouncer, PostgreSQL
from tests.servers.kafka import Kafka, KafkaCluster
from tests.servers.redis import Redis

__all__ = [
    "Kafka",
    "KafkaCluster",
    "MariaDB",
    "MissingProgramError",
    "MySQL",
    "PgBouncer",
    "PostgreSQL",
    "Redis",
    "find_free_port",
    "wait_until",
]
