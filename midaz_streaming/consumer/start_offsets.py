"""Sets a consumer group's offsets before it joins: for a snapshot, or for `--from-time`."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from datetime import datetime

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from msgspec.structs import replace

from midaz_streaming.exceptions import StreamingError
from midaz_streaming.kafka.offset_metadata import OffsetMetadata
from midaz_streaming.kafka.options import build_consumer_options
from midaz_streaming.kafka.reader import TIMEOUT_SECONDS, TopicReader

type GroupOffsets = dict[int, tuple[int, OffsetMetadata]]  # By partition.

# A broker accepts offsets from outside a group only while the group has no members.
_ACTIVE_GROUP_ERRORS = (
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.REBALANCE_IN_PROGRESS,
)


class ActiveGroupError(StreamingError):
    """The group's offsets can't be set, because another of its consumers is running."""


def read_group_offsets(group: str, topic: str, partitions: Iterable[int]) -> GroupOffsets:
    """Return the offsets that `group` has committed for `partitions` of `topic`."""
    if not (request := [TopicPartition(topic, partition) for partition in partitions]):
        return {}
    with closing(Consumer(build_consumer_options(group))) as consumer:
        results = consumer.committed(request, timeout=TIMEOUT_SECONDS)
    for result in results:
        if result.error:
            raise KafkaException(result.error)
    return {
        result.partition: (result.offset, OffsetMetadata.parse(result.metadata))
        for result in results
        if result.offset >= 0
    }


def commit_group_offsets(
    group: str, topic: str, offsets: Mapping[int, tuple[int, OffsetMetadata]]
) -> None:
    """Commit `offsets` for `group`, or raise `ActiveGroupError` if the group has members."""
    request = [
        TopicPartition(topic, partition, offset, metadata.serialize())
        for partition, (offset, metadata) in offsets.items()
    ]
    if not request:
        return
    with closing(Consumer(build_consumer_options(group))) as consumer:
        try:
            consumer.commit(offsets=request, asynchronous=False)
        except KafkaException as error:
            if error.args[0].code() not in _ACTIVE_GROUP_ERRORS:
                raise
            raise ActiveGroupError(
                f"The offsets of the group {group} can't be set while it has running consumers. "
                "Stop them, and run this again. One that was killed counts until its session ends."
            ) from None


def rewind_group(group: str, topic: str, start_time: datetime) -> None:
    """Make `group` read `topic` from `start_time`. A committed offset never moves forward."""
    with TopicReader(topic, consuming=True) as reader:
        start_offsets = reader.get_offsets_for_time(start_time)
        end_offsets = reader.get_end_offsets()
    committed_offsets = read_group_offsets(group, topic, start_offsets)
    new_offsets: GroupOffsets = {}
    for partition, start_offset in start_offsets.items():
        # A group without an offset is new, or Kafka has expired its offsets after it read them.
        default = end_offsets[partition], OffsetMetadata()
        offset, metadata = committed_offsets.get(partition, default)
        if start_offset < offset or partition not in committed_offsets:
            rewound_from = max(offset, metadata.rewound_from)
            new_offsets[partition] = start_offset, replace(metadata, rewound_from=rewound_from)
    commit_group_offsets(group, topic, new_offsets)
