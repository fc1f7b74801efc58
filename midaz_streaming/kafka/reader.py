"""Reads a topic without joining a consumer group or committing an offset."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import cached_property
from threading import Event as Flag
from time import monotonic
from typing import Any, Self

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ConfigResource,
    ResourceType,
)

from midaz_streaming.conf import conf
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.kafka.options import build_client_options, build_consumer_options

type Offsets = dict[int, int]  # By partition.

TIMEOUT_SECONDS = 10
_CONFIG_TIMEOUT_SECONDS = 3
_BATCH_SIZE = 1000
_POLL_SECONDS = 0.05
_PARTITION_REFRESH_SECONDS = 2


class TopicReadError(StreamingError):
    """The broker refused or failed a read."""


class TopicTimeoutError(TopicReadError):
    """The broker did not answer within the reader's timeout."""


class TopicReader:
    """Reads the metadata, offsets and records of one topic. Use it as a context manager.

    Args:
        topic: The topic's name.
        consuming: Whether to connect to `STREAMING_CONSUMER_BROKERS`, if that is set.
        timeout: The seconds to wait for a response, or for the next record of a range.
    """

    def __init__(
        self, topic: str, *, consuming: bool = False, timeout: float = TIMEOUT_SECONDS
    ) -> None:
        self.topic = topic
        self._consuming = consuming
        self._timeout = timeout
        self._clients = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._clients.close()
        # It has no close(), and destroying it during interpreter shutdown can hang.
        vars(self).pop("_admin_client", None)

    def list_partitions(self) -> list[int]:
        """Return the partition numbers, or an empty list if the topic does not exist."""
        with self._translate_errors():
            metadata = self._query_client.list_topics(self.topic, timeout=self._timeout)
            topic = metadata.topics[self.topic]
            if topic.error and topic.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise KafkaException(topic.error)
        return sorted(topic.partitions)

    def get_start_offsets(self) -> Offsets:
        """Return the low watermark of each partition."""
        return self._query_offsets(OFFSET_BEGINNING)

    def get_end_offsets(self) -> Offsets:
        """Return the offset after the last committed record of each partition."""
        return self._query_offsets(OFFSET_END)

    def get_offsets_for_time(self, time: datetime) -> Offsets:
        """Return each partition's first offset at or after `time`, or else its end offset."""
        end_offsets = self.get_end_offsets()
        offsets = self._query_offsets(max(0, int(time.timestamp() * 1000)))
        return end_offsets | {number: offset for number, offset in offsets.items() if offset >= 0}

    def get_committed_offsets(self, group: str) -> Offsets:
        """Return the offsets that `group` has committed, without joining it."""
        partitions = [TopicPartition(self.topic, number) for number in self.list_partitions()]
        if not partitions:
            return {}
        with self._translate_errors():
            results = self._create_consumer(group).committed(partitions, timeout=self._timeout)
        return {result.partition: result.offset for result in results if result.offset >= 0}

    def get_topic_id(self) -> str:
        """Return the id that distinguishes this topic from a deleted one of the same name."""
        with self._translate_errors():
            futures = self._admin_client.describe_topics(
                TopicCollection([self.topic]), request_timeout=self._timeout
            )
            return str(futures[self.topic].result().topic_id)

    def get_retention_ms(self) -> int | None:
        """Return the topic's `retention.ms`, or `None` if the broker does not disclose it."""
        resource = ConfigResource(ResourceType.TOPIC, self.topic)
        futures = self._admin_client.describe_configs(
            [resource], request_timeout=_CONFIG_TIMEOUT_SECONDS
        )
        try:
            return int(futures[resource].result()["retention.ms"].value)
        except KafkaException, KeyError:
            return None

    def read_range(
        self, start_offsets: Mapping[int, int], end_offsets: Mapping[int, int]
    ) -> Iterator[list[Message]]:
        """Yield batches of the records with `start <= offset < end`, in order per partition.

        A partition without a start offset is read from its low watermark. Records that retention
        has deleted are skipped.
        """
        positions = {number: start_offsets.get(number, 0) for number in end_offsets}
        positions = {
            number: offset for number, offset in positions.items() if offset < end_offsets[number]
        }
        if not positions:
            return
        self._fetch_client.assign(self._build_partitions(positions))
        deadline = monotonic() + self._timeout
        while positions:
            remaining = sum(end_offsets[number] - offset for number, offset in positions.items())
            previous_positions = dict(positions)
            records = self._fetch_records(positions, end_offsets, min(remaining, _BATCH_SIZE))
            if records:
                yield records
            if positions != previous_positions:
                deadline = monotonic() + self._timeout
            elif monotonic() > deadline:
                raise TopicTimeoutError(
                    f"Partition {min(positions)} of {self.topic} can't be read to its end: no "
                    f"record arrived for {self._timeout:g} seconds. Check its leader, and run "
                    "this again."
                )
            finished = [number for number in positions if positions[number] >= end_offsets[number]]
            for number in finished:
                del positions[number]
                self._fetch_client.incremental_unassign([TopicPartition(self.topic, number)])

    def follow_records(self, start_offsets: Mapping[int, int]) -> Iterator[list[Message]]:
        """Yield batches of records without end, and an empty batch whenever none has arrived.

        A partition without a start offset, such as a new one, is read from its low watermark.
        """
        assigned: set[int] = set()
        refresh_time = 0.0
        while True:
            if monotonic() >= refresh_time:
                added = set(self.list_partitions()) - assigned
                offsets = {number: start_offsets.get(number, OFFSET_BEGINNING) for number in added}
                self._fetch_client.incremental_assign(self._build_partitions(offsets))
                assigned |= added
                refresh_time = monotonic() + _PARTITION_REFRESH_SECONDS
            messages = self._fetch_client.consume(_BATCH_SIZE, _POLL_SECONDS)
            for message in messages:
                self._check_message(message)
            yield [message for message in messages if message.error() is None]

    def _fetch_records(
        self, positions: Offsets, end_offsets: Mapping[int, int], max_count: int
    ) -> list[Message]:
        """Return the next records of a range, and advance `positions`."""
        records = []
        for message in self._fetch_client.consume(max_count, _POLL_SECONDS):
            number: Any = message.partition()
            offset: Any = message.offset()
            if message.error() is not None:
                self._check_message(message)
                # Transaction markers have offsets but are not delivered, so only this shows them.
                if number in positions and offset is not None:
                    positions[number] = max(positions[number], offset)
            elif number in positions:
                positions[number] = offset + 1
                if offset < end_offsets[number]:
                    records.append(message)
        return records

    def _check_message(self, message: Message) -> None:
        """Raise for any error but the end of a partition and the group, which is never joined."""
        error = message.error()
        ignored = (KafkaError._PARTITION_EOF, KafkaError.GROUP_AUTHORIZATION_FAILED)
        if error is not None and error.code() not in ignored:
            raise self._build_error(error)

    def _query_offsets(self, timestamp: int) -> Offsets:
        """Send ListOffsets, for which `timestamp` can also be OFFSET_BEGINNING or OFFSET_END."""
        partitions = self._build_partitions(dict.fromkeys(self.list_partitions(), timestamp))
        if not partitions:
            return {}
        with self._translate_errors():
            results = self._query_client.offsets_for_times(partitions, timeout=self._timeout)
            for result in results:
                if result.error:
                    raise KafkaException(result.error)
        return {result.partition: result.offset for result in results}

    def _build_partitions(self, offsets: Offsets) -> list[TopicPartition]:
        return [TopicPartition(self.topic, number, offset) for number, offset in offsets.items()]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as exception:
            error = exception.args[0]
            if error.name().endswith("AUTHORIZATION_FAILED"):
                raise self._build_error(error) from None
            raise TopicTimeoutError(
                f"The broker did not say where {self.topic} ends: {error.str()}. Run "
                "streaming_status to find why."
            ) from None

    def _build_error(self, error: KafkaError) -> TopicReadError:
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            return TopicReadError(f"This user may not read {self.topic}. Grant it Read there.")
        return TopicReadError(f"{self.topic} can't be read: {error.str()}")

    # A broker answers a connection's requests in order. With a connection of their own, queries
    # never wait for a fetch, so `fetch.wait.max.ms` can stay long enough for tiered storage.
    @cached_property
    def _query_client(self) -> Consumer:
        return self._create_consumer()

    @cached_property
    def _fetch_client(self) -> Consumer:
        return self._create_consumer()

    @cached_property
    def _admin_client(self) -> AdminClient:
        client = AdminClient(build_client_options({"log_level": 0}, consuming=self._consuming))
        client.poll(0)  # Serves the OAuth callback.
        return client

    def _create_consumer(self, group: str = "") -> Consumer:
        # librdkafka requires a group id. This prefix matches the service's ACLs.
        options = build_consumer_options(group or f"{conf.consumer_group or conf.source}.browse")
        options |= {
            "auto.offset.reset": "earliest",
            "allow.auto.create.topics": False,
            "enable.partition.eof": True,
            "log_level": 0,
        }
        if not self._consuming:
            options["bootstrap.servers"] = ",".join(conf.brokers)
        consumer = Consumer(options)
        self._clients.callback(consumer.close)
        return consumer


def read_topics(
    topics: Sequence[str], stop: Flag, *, from_start: bool, follow: bool
) -> Iterator[Message]:
    """Yield the records of several topics on the consumer's brokers.

    Args:
        topics: The topics' names. One that does not exist has no records.
        stop: Ends the iteration when it is set.
        from_start: Whether to start at the low watermarks instead of the end offsets.
        follow: Whether to wait for new records instead of stopping at the end offsets.
    """
    with ExitStack() as stack:
        streams = []
        for topic in topics:
            reader = stack.enter_context(TopicReader(topic, consuming=True))
            end_offsets = reader.get_end_offsets()
            start_offsets = reader.get_start_offsets() if from_start else end_offsets
            if follow:
                streams.append(reader.follow_records(start_offsets))
            else:
                streams.append(reader.read_range(start_offsets, end_offsets))
        while streams:
            stream = streams.pop(0)
            messages = next(stream, None)
            if messages is None:
                continue
            streams.append(stream)
            for message in messages:
                if stop.is_set():
                    return
                yield message
            if stop.is_set():
                return
