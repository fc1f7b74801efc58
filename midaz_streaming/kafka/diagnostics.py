"""Reads the state of topics and consumer groups from the broker, within a deadline."""

from time import monotonic
from types import SimpleNamespace
from typing import NamedTuple, Self

from confluent_kafka import Consumer, KafkaError, TopicPartition
from confluent_kafka.admin import AdminClient

from midaz_streaming.conf import conf
from midaz_streaming.kafka.offset_metadata import OffsetMetadata
from midaz_streaming.kafka.options import build_client_options, build_consumer_options
from midaz_streaming.kafka.topics import get_topic_config, request_topic_config
from midaz_streaming.redaction import redact_credentials

PROBE_TIMEOUT_SECONDS = 4


class TopicDescription(NamedTuple):
    """A topic's metadata. A topic that is missing or not authorized has no partitions."""

    name: str
    is_authorized: bool
    partitions: list[int]
    leaderless_partitions: list[int]
    # The lowest count of any partition.
    replica_count: int
    broker_count: int


class GroupOffset(NamedTuple):
    """A consumer group's position in one partition."""

    topic: str
    partition: int
    lag: int
    # How many records Kafka deleted before the group had handled them.
    deleted_count: int
    metadata: OffsetMetadata


class BrokerProbe:
    """A connection as the producer or, if `group` is set, as a consumer that never joins it.

    Its methods raise `KafkaException` if the broker fails, or does not answer by the deadline.
    """

    def __init__(self, group: str | None) -> None:
        self._deadline = monotonic() + PROBE_TIMEOUT_SECONDS
        self._is_consumer = group is not None
        self._log_lines: list[str] = []
        options = build_consumer_options(group or f"{conf.source}.browse")
        # Some causes reach only librdkafka's log, and not its error callback.
        options["logger"] = SimpleNamespace(log=lambda *args: self._log_lines.append(args[-1]))
        if not self._is_consumer:
            options["bootstrap.servers"] = ",".join(conf.brokers)
        self._consumer = Consumer(options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._consumer.close()

    def read_log(self) -> list[str]:
        """Return the lines that librdkafka has logged, without credentials."""
        self._consumer.poll(0)
        return [redact_credentials(line) for line in self._log_lines]

    def describe_topic(self, name: str) -> TopicDescription:
        """Fetch the metadata of the topic `name`, without creating it."""
        cluster = self._consumer.list_topics(name, timeout=self._get_timeout())
        topic = cluster.topics[name]
        partitions = topic.partitions.values()
        error_code = topic.error.code() if topic.error else None
        return TopicDescription(
            name=name,
            is_authorized=error_code != KafkaError.TOPIC_AUTHORIZATION_FAILED,
            partitions=sorted(topic.partitions),
            leaderless_partitions=sorted(
                partition.id for partition in partitions if partition.leader < 0
            ),
            replica_count=min((len(partition.replicas) for partition in partitions), default=0),
            broker_count=len(cluster.brokers),
        )

    def read_topic_configs(self, names: list[str]) -> dict[str, dict[str, str]]:
        """Return the settings of each topic that the broker describes to this Kafka user."""
        admin = AdminClient(build_client_options({"log_level": 0}, consuming=self._is_consumer))
        admin.poll(0)
        # Half of the remaining time, since some brokers never answer this request.
        timeout = self._get_timeout() / 2
        futures = {name: request_topic_config(admin, name, timeout) for name in names}
        return {
            name: get_topic_config(future)
            for name, future in futures.items()
            if future.exception() is None
        }

    def read_group_offsets(self, topics: list[TopicDescription]) -> list[GroupOffset]:
        """Return the group's position in each partition of `topics` that has a leader."""
        partitions = [
            TopicPartition(topic.name, partition)
            for topic in topics
            for partition in topic.partitions
            if partition not in topic.leaderless_partitions
        ]
        if not partitions:
            return []
        offsets = []
        for committed in self._consumer.committed(partitions, timeout=self._get_timeout()):
            start, end = self._consumer.get_watermark_offsets(committed, self._get_timeout())
            position = committed.offset if start <= committed.offset <= end else start
            offsets.append(
                GroupOffset(
                    topic=committed.topic,
                    partition=committed.partition,
                    lag=end - position,
                    deleted_count=start - committed.offset if 0 <= committed.offset < start else 0,
                    metadata=OffsetMetadata.parse(committed.metadata),
                )
            )
        return offsets

    def _get_timeout(self) -> float:
        return max(0.1, self._deadline - monotonic())
