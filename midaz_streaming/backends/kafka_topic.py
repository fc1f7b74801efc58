"""What the Kafka backend knows about its topic: which events it can take now, and why not."""

import _thread
import struct
from contextlib import suppress
from functools import lru_cache
from math import inf
from types import BuiltinFunctionType

from confluent_kafka import KafkaError, KafkaException, Producer

from midaz_streaming.backends.base import PartitionUnavailable
from midaz_streaming.conf import conf
from midaz_streaming.contract.event import Event
from midaz_streaming.db.clock import monotonic
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.kafka.topics import TopicProvisioner

# The broker returns these for one partition, while the others may work.
_PARTITION_ERRORS = frozenset(
    (
        KafkaError.NOT_ENOUGH_REPLICAS,
        KafkaError.NOT_ENOUGH_REPLICAS_AFTER_APPEND,
        KafkaError.KAFKA_STORAGE_ERROR,
    )
)
# These are consequences of another error, which is more useful to report.
_SYMPTOMS = frozenset(("_ALL_BROKERS_DOWN", "_MSG_TIMED_OUT"))
_HANDSHAKE_ERRORS = frozenset(("_SSL", "_AUTHENTICATION"))
_METADATA_TIMEOUT_SECONDS = 0.2
# With cooperative threads, a call into librdkafka blocks the whole process.
_COOPERATIVE_METADATA_TIMEOUT_SECONDS = 0.02
_MURMUR2_SEED, _MURMUR2_MULTIPLIER, _MASK_32 = 0x9747B28C, 0x5BD1E995, 0xFFFFFFFF


class KafkaDeliveryError(StreamingError):
    """Kafka has not stored an event, but may at a later attempt."""


def describe_kafka_error(error: KafkaError) -> str:
    """Return the name of the error's code and its text, which the diagnosis matches."""
    return f"{error.name()}: {error.str()}"


@lru_cache(maxsize=4096)
def hash_partition_key(key: str) -> int:
    """Return Kafka's positive MurmurHash2 of `key`. Modulo their count, it is the partition."""
    data = key.encode()
    word_count = len(data) // 4
    state = _MURMUR2_SEED ^ len(data)
    for word in struct.unpack_from(f"<{word_count}I", data):
        mixed = word * _MURMUR2_MULTIPLIER & _MASK_32
        mixed = (mixed ^ mixed >> 24) * _MURMUR2_MULTIPLIER
        state = (state * _MURMUR2_MULTIPLIER ^ mixed) & _MASK_32
    if tail := data[4 * word_count :]:
        state = (state ^ int.from_bytes(tail, "little")) * _MURMUR2_MULTIPLIER & _MASK_32
    state = (state ^ state >> 13) * _MURMUR2_MULTIPLIER & _MASK_32
    return (state ^ state >> 15) & 0x7FFFFFFF


class TopicState:
    """The settings, partitions and last error of the topic that one backend sends to.

    Attributes:
        partition_count: The count in the last metadata, or 0 if there has been none.
        leaderless_partitions: The partitions without a leader in the last metadata.
        failing_partitions: The error of each partition whose last record failed on its own.
        last_error: The client's or the broker's last error, until the next acknowledgement.
        refreshed_at: The `monotonic()` time of the last metadata request.
    """

    def __init__(self, topic: str, *, can_predict_partitions: bool) -> None:
        self.partition_count = 0
        self.leaderless_partitions: frozenset[int] = frozenset()
        self.failing_partitions: dict[int, KafkaError] = {}
        self.last_error: KafkaError | None = None
        self.refreshed_at = -inf
        self._topic, self._can_predict_partitions = topic, can_predict_partitions
        self._provisioner = TopicProvisioner([topic, f"{topic}.dlq"])
        # For a failing partition, the one event that is sent to detect its recovery.
        self._probes: dict[int, Event] = {}

    @property
    def is_ready(self) -> bool:
        """Whether the topic's settings are known, so that `check_event` can be trusted."""
        return self._provisioner.is_inspected

    @property
    def is_compacted(self) -> bool:
        """Whether events must wait. Without an outbox, that would lose more than compaction."""
        return self._topic in self._provisioner.compacted_topics and conf.outbox

    @property
    def has_faults(self) -> bool:
        """Whether `check_event` may raise."""
        return bool(self.leaderless_partitions or self.failing_partitions) or self.is_compacted

    def poll(self) -> None:
        """Advance the creation and inspection of the topic."""
        self._provisioner.poll()

    def close(self) -> None:
        """Destroy the admin client, which would otherwise hang the interpreter's exit."""
        self._provisioner.close()

    def get_error(self) -> Exception | None:
        """Return the most specific known cause of failures."""
        if self.is_compacted:
            return KafkaDeliveryError(
                f"The topic {self._topic} has cleanup.policy=compact, which would delete events"
            )
        if self.leaderless_partitions:
            partitions = ", ".join(map(str, sorted(self.leaderless_partitions)))
            return PartitionUnavailable(
                f"LEADER_NOT_AVAILABLE: partition {partitions} of {self._topic} has no leader"
            )
        error = self.last_error
        return None if error is None else KafkaDeliveryError(describe_kafka_error(error))

    def check_event(self, event: Event) -> None:
        """Raise the error that `event` would meet, so that it takes no room in the producer."""
        partition = self._predict_partition(event)
        is_leaderless = (
            partition in self.leaderless_partitions
            and len(self.leaderless_partitions) < self.partition_count
        )
        if (self.is_compacted or is_leaderless) and (error := self.get_error()):
            raise error
        cause = None if partition is None else self.failing_partitions.get(partition)
        if partition is None or cause is None or not self._has_healthy_partition():
            return
        if self._probes.setdefault(partition, event) is not event:
            raise PartitionUnavailable(describe_kafka_error(cause))

    def _predict_partition(self, event: Event) -> int | None:
        """Without an outbox, a failed event is lost, so it should rather wait in the producer."""
        if not conf.outbox:
            return None
        if event.partition is not None:
            return event.partition
        if not (self._can_predict_partitions and self.partition_count):
            return None
        return hash_partition_key(event.partition_key) % self.partition_count

    def _has_healthy_partition(self) -> bool:
        unavailable = self.leaderless_partitions | self.failing_partitions.keys()
        return len(unavailable) < self.partition_count

    def record_success(self, partition: int | None) -> None:
        """Take note of an acknowledgement from `partition`."""
        self.last_error = None
        if self.failing_partitions and partition is not None:
            self.failing_partitions.pop(partition, None)
            self._probes.pop(partition, None)

    def record_failure(self, error: KafkaError, partition: int | None) -> Exception:
        """Take note that a record for `partition` has failed, and return the error to report."""
        self.record_error(error)
        self._provisioner.request_again()
        self._probes.clear()
        if error.code() in _PARTITION_ERRORS and partition is not None:
            self.failing_partitions[partition] = error
            if self._has_healthy_partition():
                return PartitionUnavailable(describe_kafka_error(error))
        return KafkaDeliveryError(describe_kafka_error(self.last_error or error))

    def record_error(self, error: KafkaError) -> None:
        """Keep `error` as the last one, unless it only follows from the previous one."""
        if (previous := self.last_error) is not None:
            if error.name() in _SYMPTOMS:
                return
            # A host name may have a second address that refuses connections.
            if error.name() == "_TRANSPORT" and previous.name() in _HANDSHAKE_ERRORS:
                return
        self.last_error = error

    def refresh_metadata(self, producer: Producer) -> bool:
        """Read the topic's partitions, also for `producer` itself. Return whether that worked."""
        is_cooperative = not isinstance(_thread.get_ident, BuiltinFunctionType)
        timeout = (
            _COOPERATIVE_METADATA_TIMEOUT_SECONDS if is_cooperative else _METADATA_TIMEOUT_SECONDS
        )
        metadata = None
        with suppress(KafkaException):
            metadata = producer.list_topics(self._topic, timeout=timeout).topics.get(self._topic)
        self.refreshed_at = monotonic()
        if metadata is None or metadata.error:
            self.leaderless_partitions = frozenset()
            if metadata is not None:
                self.record_failure(metadata.error, None)
            return False
        self.partition_count = len(metadata.partitions)
        self.leaderless_partitions = frozenset(
            index for index, partition in metadata.partitions.items() if partition.leader < 0
        )
        return True
