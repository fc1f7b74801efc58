"""Creates topics with safe settings and detects compaction, without waiting for the broker."""

import logging
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain, combinations, repeat
from typing import Any

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ConfigResource,
    ResourceType,
)
from confluent_kafka.cimpl import NewTopic

from midaz_streaming.conf import conf
from midaz_streaming.db.clock import monotonic
from midaz_streaming.kafka.options import build_client_options, get_max_batch_bytes

logger = logging.getLogger("midaz_streaming")

SAFE_REPLICA_COUNT = 3
SAFE_MIN_IN_SYNC_REPLICAS = 2
_BROKER_DEFAULT = -1
_RETRY_SECONDS = 5
_REFRESH_SECONDS = 60
_REQUEST_TIMEOUT_SECONDS = 5
# The broker rejects a setting of the request, so a request without that setting may succeed.
_SETTING_ERRORS = frozenset(
    (KafkaError.INVALID_CONFIG, KafkaError.POLICY_VIOLATION, KafkaError.INVALID_REQUEST)
)

# A coroutine that yields while it waits for the broker, and that `poll()` resumes.
type Steps[T] = Generator[None, None, T]


def is_compacted(config: Mapping[str, str]) -> bool:
    """Whether a topic with `config` keeps only the last record of each key."""
    return "compact" in config.get("cleanup.policy", "")


def request_topic_config(admin: AdminClient, topic: str, timeout: float) -> Future[Any]:
    """Send DescribeConfigs for `topic`. Pass the future to `get_topic_config`."""
    resource = ConfigResource(ResourceType.TOPIC, topic)
    return admin.describe_configs([resource], request_timeout=timeout)[resource]


def get_topic_config(future: Future[Any]) -> dict[str, str]:
    """Return the settings from a future of `request_topic_config` that has succeeded."""
    entries = future.result()
    return {name: entry.value for name, entry in entries.items() if entry.value is not None}


def build_topic_config(topic: str, replica_count: int) -> dict[str, str]:
    """Return the settings of a new topic, starting with the one that is least important."""
    config = {}
    if topic.endswith(".dlq"):
        # An operator may take longer to resolve a dead letter than the default retention.
        config["retention.ms"] = "-1"
    config["max.message.bytes"] = str(get_max_batch_bytes())
    if replica_count != _BROKER_DEFAULT:
        # With two replicas, requiring both would refuse writes during every broker restart.
        is_safe = replica_count >= SAFE_REPLICA_COUNT
        config["min.insync.replicas"] = str(SAFE_MIN_IN_SYNC_REPLICAS if is_safe else 1)
    config["cleanup.policy"] = "delete"
    return config


def iter_config_subsets(config: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yield `config`, then `config` without one setting, then without two, and so on."""
    for omitted_count in range(len(config) + 1):
        for omitted_names in combinations(config, omitted_count):
            yield {name: value for name, value in config.items() if name not in omitted_names}


class TopicProvisioner:
    """Inspects `topics` periodically, and creates those that are missing.

    Attributes:
        is_inspected: Whether the broker has answered, or refused, the first inspection.
        compacted_topics: The topics that were compacted at their last inspection.
    """

    def __init__(self, topics: list[str], *, consuming: bool = False) -> None:
        self.is_inspected = False
        self.compacted_topics: set[str] = set()
        self._topics = topics
        self._options = build_client_options({"log_level": 0}, consuming=consuming)
        self._steps: Steps[None] | None = None
        self._finished_at = float("-inf")
        self._interval = _RETRY_SECONDS
        self._logged_errors: set[tuple[str, int]] = set()

    def request_again(self) -> None:
        """Inspect soon: a topic may have been deleted, or the right to create it granted."""
        self._interval = _RETRY_SECONDS

    def poll(self) -> None:
        """Advance the current inspection, or start one if it is due."""
        if self._steps is None:
            if monotonic() < self._finished_at + self._interval:
                return
            self._steps = self._provision_topics()
        try:
            next(self._steps)
        except StopIteration:
            self._steps, self._finished_at = None, monotonic()

    def close(self) -> None:
        """Destroy the admin client, which deadlocks if that is left to interpreter shutdown."""
        if self._steps is not None:
            self._steps.close()
            self._steps = None

    def _provision_topics(self) -> Steps[None]:
        admin = AdminClient(self._options)
        is_ready = True
        for topic in self._topics:
            is_ready &= yield from self._provision_topic(admin, topic)
        self.is_inspected = True
        self._interval = _REFRESH_SECONDS if is_ready else _RETRY_SECONDS

    def _provision_topic(self, admin: AdminClient, topic: str) -> Steps[bool]:
        """Return False if `topic` is compacted or missing."""
        # The first timeout is short, since a broker without an admin API shows only after it.
        for timeout in chain([1], repeat(_REQUEST_TIMEOUT_SECONDS)):
            future = request_topic_config(admin, topic, timeout)
            error = yield from _wait_for_error(admin, future)
            if error is None or error.name() != "_TIMED_OUT":
                break
            if _has_no_controller(admin):
                self._request_auto_creation(topic)
                return True
        if error is None and is_compacted(get_topic_config(future)):
            self.compacted_topics.add(topic)
            return False
        if error is None or error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            self.compacted_topics.discard(topic)
        if error is None:
            return True
        # The topic is missing, or this Kafka user may not describe it.
        if conf.topic_auto_provision:
            yield from self._create_topic(admin, topic)
        return error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART

    def _create_topic(self, admin: AdminClient, topic: str) -> Steps[None]:
        """Request the safest topic first, and omit only what the broker rejects."""
        replica_counts = [*range(SAFE_REPLICA_COUNT, 0, -1), _BROKER_DEFAULT]
        if conf.topic_replication_factor > 0:
            replica_counts = [conf.topic_replication_factor]
        partition_count = conf.topic_partitions or _BROKER_DEFAULT
        for replica_count in replica_counts:
            for config in iter_config_subsets(build_topic_config(topic, replica_count)):
                request = NewTopic(topic, partition_count, replica_count, config=config)
                futures = admin.create_topics([request], request_timeout=_REQUEST_TIMEOUT_SECONDS)
                error = yield from _wait_for_error(admin, futures[topic])
                if error is None or error.code() == KafkaError.TOPIC_ALREADY_EXISTS:
                    return
                if error.code() == KafkaError.INVALID_REPLICATION_FACTOR:
                    break
                if error.code() not in _SETTING_ERRORS:
                    self._log_error_once(topic, error)
                    return
        assert error is not None
        self._log_error_once(topic, error)

    def _request_auto_creation(self, topic: str) -> None:
        """Create `topic` through a metadata request, on a broker that has no admin API."""
        if conf.topic_auto_provision:
            admin = AdminClient(self._options | {"allow.auto.create.topics": True})
            with suppress(KafkaException):
                admin.list_topics(topic, timeout=1)

    def _log_error_once(self, topic: str, error: KafkaError) -> None:
        if (topic, error.code()) not in self._logged_errors:
            self._logged_errors.add((topic, error.code()))
            logger.warning("Could not create the topic %s: %s", topic, error)


def _wait_for_error(admin: AdminClient, future: Future[Any]) -> Steps[KafkaError | None]:
    while not future.done():
        admin.poll(0)
        yield
    # Not `result()`: the traceback of a raised exception would keep `admin` alive in a cycle.
    exception = future.exception()
    return exception.args[0] if exception else None


def _has_no_controller(admin: AdminClient) -> bool:
    """Whether the broker answers but can't serve admin requests, like librdkafka's mock cluster."""
    try:
        metadata = admin.list_topics(timeout=0.02)
    except KafkaException:
        return False
    return metadata.controller_id not in metadata.brokers
