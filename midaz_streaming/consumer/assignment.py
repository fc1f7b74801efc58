"""The partitions that are assigned to this consumer, and the offsets that it commits for them."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic, time

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from msgspec.structs import replace

from midaz_streaming import telemetry
from midaz_streaming.consumer.schedule import Partition, Schedule
from midaz_streaming.kafka.offset_metadata import OffsetMetadata, is_topic_recreated
from midaz_streaming.kafka.options import build_client_options

logger = logging.getLogger("midaz_streaming")

GAPS_METRIC = "streaming_consumer_gaps_total"
_REQUEST_TIMEOUT_SECONDS = 2
# Unchanged offsets are committed again at this interval, in case a commit failed.
_RECOMMIT_SECONDS = 10

type PartitionId = tuple[str, int]  # A topic and a partition number.
type CommittedOffsets = dict[PartitionId, tuple[int, OffsetMetadata]]


@dataclass(eq=False)
class AssignedPartition(Partition):
    """A partition, with this consumer's position in it."""

    next_offset: int | None = None
    is_at_end: bool = False
    metadata: OffsetMetadata = field(default_factory=OffsetMetadata)


class Assignment:
    """Only the polling thread may use it, except for the methods that measure."""

    def __init__(self, consumer: Consumer, schedule: Schedule, group: str) -> None:
        self._consumer, self._schedule, self._group = consumer, schedule, group
        self._admin = AdminClient(build_client_options({"log_level": 0}, consuming=True))
        self._partitions: dict[PartitionId, AssignedPartition] = {}
        self._paused: set[PartitionId] = set()
        self._committed: CommittedOffsets = {}
        self._recommit_at = self._verified_at = 0.0
        self._has_joined = False

    @property
    def is_caught_up(self) -> bool:
        """Whether every assigned partition has been fetched to its end."""
        return self._has_joined and all(state.is_at_end for state in self._partitions.values())

    def assign_partitions(self, partitions: list[TopicPartition]) -> None:
        """Start to track `partitions`, from their committed offsets."""
        for partition in partitions:
            self._partitions[partition.topic, partition.partition] = AssignedPartition()
        if partitions:
            with suppress(KafkaException):  # A gap since the last commit is then not reported.
                for committed in self._consumer.committed(partitions, timeout=5):
                    state = self._partitions[committed.topic, committed.partition]
                    state.next_offset = committed.offset if committed.offset >= 0 else None
                    state.metadata = OffsetMetadata.parse(committed.metadata)
        self._has_joined, self._verified_at = True, 0
        self._schedule.last_active_at = monotonic()

    def revoke_partitions(self, partitions: list[TopicPartition]) -> None:
        """Release `partitions` at once. The inbox makes the next owner wait for running events."""
        self.commit_offsets(wait=True)
        self.set_paused(False)  # librdkafka would keep a partition paused when it is reassigned.
        for partition in partitions:
            if state := self._partitions.pop((partition.topic, partition.partition), None):
                self._schedule.drop_partition(state)

    def revoke_all_partitions(self) -> None:
        """Commit the offsets and release every partition."""
        self.revoke_partitions([TopicPartition(*partition_id) for partition_id in self._partitions])

    def advance_position(
        self, message: Message, *, is_end_marker: bool = False
    ) -> AssignedPartition | None:
        """Move past `message` and return its partition, or `None` if that is not assigned."""
        partition_id = message.topic() or "", message.partition() or 0
        offset = message.offset() or 0
        if state := self._partitions.get(partition_id):
            if state.next_offset is not None and offset != state.next_offset:
                self._check_offset_jump(partition_id, state.next_offset, offset)
            state.next_offset = offset if is_end_marker else offset + 1
            state.is_at_end = is_end_marker
        return state

    def rewind_recreated_topics(self, interval: float) -> set[PartitionId]:
        """Seek to the start of recreated topics and return their partitions.

        The broker is asked at most once in `interval` seconds.
        """
        self._admin.poll(0)
        if not self._partitions or monotonic() - self._verified_at < interval:
            return set()
        topics = TopicCollection(list({topic for topic, _ in self._partitions}))
        futures = self._admin.describe_topics(topics, request_timeout=_REQUEST_TIMEOUT_SECONDS)
        rewound = set()
        for partition_id, state in self._partitions.items():
            with suppress(KafkaException):  # The next call retries.
                topic_id = str(futures[partition_id[0]].result().topic_id)
                if is_topic_recreated(state.metadata.topic_id, topic_id):
                    self._consumer.seek(TopicPartition(*partition_id, OFFSET_BEGINNING))
                    self._reset_position(partition_id, "the topic was deleted and created again")
                    rewound.add(partition_id)
                state.metadata = replace(state.metadata, topic_id=topic_id)
        self._verified_at = monotonic()
        return rewound

    def commit_offsets(self, *, wait: bool = False) -> None:
        """Commit the lowest unfinished offset of each partition."""
        offsets = self._compute_offsets()
        if offsets and (wait or offsets != self._committed or monotonic() >= self._recommit_at):
            request = [
                TopicPartition(*partition_id, offset, metadata.serialize())
                for partition_id, (offset, metadata) in offsets.items()
            ]
            self._committed, self._recommit_at = offsets, monotonic() + _RECOMMIT_SECONDS
            with suppress(KafkaException):  # The inbox ignores what is then read again.
                if wait:
                    self._consumer.commit(offsets=request, asynchronous=False)
                else:
                    self._consumer.commit(offsets=request, asynchronous=True)

    def set_paused(self, is_paused: bool) -> None:
        """Pause or resume the fetching of every assigned partition."""
        paused = set(self._partitions) if is_paused else set()
        if paused != self._paused:
            self._consumer.pause([TopicPartition(*key) for key in paused - self._paused])
            self._consumer.resume([TopicPartition(*key) for key in self._paused - paused])
            self._paused = paused

    def measure_lag(self) -> int | None:
        """Count the records from the committed offsets on, or return `None` if Kafka fails."""
        offsets = self._get_committed_offsets()
        if not offsets:
            return 0
        latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
        request = {TopicPartition(*partition_id): latest for partition_id in offsets}
        futures = self._admin.list_offsets(request, request_timeout=_REQUEST_TIMEOUT_SECONDS)
        lag = 0
        try:
            for partition, future in futures.items():
                committed_offset, _ = offsets[partition.topic, partition.partition]
                lag += max(0, future.result().offset - committed_offset)
        except KafkaException:
            return None
        return lag

    def measure_retry_count(self) -> int:
        """Count the events that were being retried at the last commit."""
        return sum(metadata.retrying for _, metadata in self._get_committed_offsets().values())

    def measure_retry_age(self) -> float:
        """Return the seconds since the oldest of those events first failed."""
        ages = (
            time() - metadata.retrying_since
            for _, metadata in self._get_committed_offsets().values()
            if metadata.retrying
        )
        return max(ages, default=0)

    def _get_committed_offsets(self) -> CommittedOffsets:
        return {key: value for key, value in self._committed.items() if key in self._partitions}

    def _compute_offsets(self) -> CommittedOffsets:
        offsets = {}
        for partition_id, state in self._partitions.items():
            if state.next_offset is None:
                continue
            records = self._schedule.list_unfinished(state)
            failure_times = [
                record.retry_state.first_failed_at.timestamp()
                for record in records
                if record.retry_state
            ]
            metadata = replace(
                state.metadata,
                retrying=len(failure_times),
                retrying_since=min(failure_times, default=0),
            )
            offsets[partition_id] = records[0].offset if records else state.next_offset, metadata
        return offsets

    def _check_offset_jump(self, partition_id: PartitionId, expected: int, actual: int) -> None:
        if actual < expected:
            self._reset_position(partition_id, f"its offsets went back from {expected} to {actual}")
            return
        # Compaction and transactions also leave gaps, but not below the low watermark.
        partition = TopicPartition(*partition_id)
        low_watermark, _ = self._consumer.get_watermark_offsets(partition, cached=True)
        if low_watermark > expected:
            count = min(low_watermark, actual) - expected
            cause = f"Kafka deleted {count} records from offset {expected} before they were read"
            self._report_gap(partition_id, cause)

    def _reset_position(self, partition_id: PartitionId, cause: str) -> None:
        state = self._partitions[partition_id]
        state.next_offset = None
        state.metadata = replace(state.metadata, rewound_from=0)
        for record in self._schedule.list_unfinished(state):
            record.offset = 0  # It is still handled, but its offset now belongs to another record.
        self._report_gap(partition_id, cause)

    def _report_gap(self, partition_id: PartitionId, cause: str) -> None:
        state = self._partitions[partition_id]
        state.metadata = replace(state.metadata, lost=cause, lost_at=time())
        telemetry.increment_counter(GAPS_METRIC, group=self._group, topic=partition_id[0])
        logger.error("%s may have missed events of %s[%d]: %s.", self._group, *partition_id, cause)
