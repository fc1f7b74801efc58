"""Checks the broker, the topics and the consumer groups for `streaming_status`."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from time import time

from confluent_kafka import KafkaException

from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.kafka.diagnostics import BrokerProbe, GroupOffset, TopicDescription
from midaz_streaming.kafka.options import MAX_RECORD_BYTES
from midaz_streaming.kafka.topics import (
    SAFE_MIN_IN_SYNC_REPLICAS,
    SAFE_REPLICA_COUNT,
    is_compacted,
)
from midaz_streaming.ops import problems
from midaz_streaming.ops.problems import Problem
from midaz_streaming.redaction import escape_unprintable

UNREACHABLE = "unreachable"
_LOSS_WARNING_SECONDS = 7 * 86_400
_MILLISECONDS_PER_DAY = 86_400_000


@dataclass
class BrokerStatus:
    """What one Kafka client found."""

    state: str = UNREACHABLE
    # The partition count of each topic, or None if the topic is missing.
    topics: dict[str, int | None] = field(default_factory=dict)
    lag: dict[str, int] = field(default_factory=dict)
    # For each group, "events" and "oldest_age_seconds" of the events that it is retrying.
    retrying: dict[str, dict[str, float]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def check_broker(topic_names: list[str], group: str | None) -> BrokerStatus:
    """Check `topic_names` as their producer or, if `group` is set, as their consumer."""
    status = BrokerStatus()
    with BrokerProbe(group) as probe:
        try:
            topics = [probe.describe_topic(name) for name in topic_names]
            status.state = "reachable and logged in" if conf.sasl_mechanism else "reachable"
            for topic in topics:
                _check_availability(status, topic, is_consumer=group is not None)
            if group is None:
                _check_own_topics(status, probe, topics)
            else:
                _check_group(status, group, probe.read_group_offsets(topics))
                dead_letter_topic = headers.get_dead_letter_topic_name(conf.source)
                _check_own_topics(status, probe, [probe.describe_topic(dead_letter_topic)])
        except KafkaException as error:
            if error.args[0].name() == "GROUP_AUTHORIZATION_FAILED":
                cause = f"This Kafka user may not use the consumer group {group}."
                status.problems.append(Problem(cause, "Grant Read on the group."))
            else:
                status.state = UNREACHABLE
                default = problems.UNRESPONSIVE_BROKER
                status.problems.append(problems.diagnose_errors(probe.read_log(), default))
    return status


def _check_availability(status: BrokerStatus, topic: TopicDescription, is_consumer: bool) -> None:
    status.topics[topic.name] = len(topic.partitions) or None
    if not topic.is_authorized:
        status.problems.append(problems.UNAUTHORIZED_TOPIC._replace(detail=topic.name))
    elif topic.leaderless_partitions:
        detail = f"{topic.name}{topic.leaderless_partitions}"
        status.problems.append(problems.LEADERLESS_PARTITION._replace(detail=detail))
    elif not topic.partitions and is_consumer:
        remedy = "Start its producer, or correct STREAMING_CONSUMER_APPS."
        status.problems.append(Problem(f"The topic {topic.name} is missing.", remedy))
    elif not topic.partitions and not _is_dead_letter_topic(topic):
        status.problems.append(problems.MISSING_TOPIC._replace(detail=topic.name))


def _check_own_topics(
    status: BrokerStatus, probe: BrokerProbe, topics: list[TopicDescription]
) -> None:
    """Compare the topics that this service writes with the settings that it creates them with."""
    topics = [topic for topic in topics if topic.partitions]
    configs = probe.read_topic_configs([topic.name for topic in topics])
    for topic in topics:
        config = configs.get(topic.name, {})
        _check_replication(status, topic, config)
        if _is_dead_letter_topic(topic):
            _check_dead_letter_retention(status, topic.name, config)
        elif not config:
            status.warnings.append(
                f"The settings of {topic.name} can't be read, so a compacted topic would go "
                "unnoticed. Grant this Kafka user DescribeConfigs on the topic."
            )
        elif is_compacted(config):
            status.problems.append(problems.COMPACTED_TOPIC._replace(detail=topic.name))
        if int(config.get("max.message.bytes", MAX_RECORD_BYTES)) < MAX_RECORD_BYTES:
            status.warnings.append(
                f"{topic.name} refuses records over {int(config['max.message.bytes']):,} bytes. "
                f"Set its max.message.bytes to {MAX_RECORD_BYTES} to allow the largest event."
            )


def _check_replication(
    status: BrokerStatus, topic: TopicDescription, config: dict[str, str]
) -> None:
    possible_count = min(topic.broker_count, SAFE_REPLICA_COUNT)
    min_in_sync = int(config.get("min.insync.replicas", SAFE_MIN_IN_SYNC_REPLICAS))
    if min(topic.replica_count, min_in_sync) >= SAFE_MIN_IN_SYNC_REPLICAS:
        return
    if topic.replica_count < SAFE_REPLICA_COUNT:
        replicas = "one replica" if topic.replica_count == 1 else "two replicas"
        cause = f"{topic.name} has {replicas}, so the loss of one disk can lose events."
        is_explicit = topic.replica_count == conf.topic_replication_factor
        if topic.replica_count >= possible_count or is_explicit:
            status.warnings.append(cause)
        else:
            remedy = f"Reassign its partitions to {possible_count} replicas each."
            status.problems.append(Problem(cause, remedy))
    else:
        cause = (
            f"{topic.name} accepts a write that only one replica has, so the loss of one disk can "
            "lose events."
        )
        remedy = f"Set the topic's min.insync.replicas to {SAFE_MIN_IN_SYNC_REPLICAS}."
        status.problems.append(Problem(cause, remedy))


def _check_dead_letter_retention(status: BrokerStatus, name: str, config: dict[str, str]) -> None:
    deletions = []
    if (retention_ms := int(config.get("retention.ms", -1))) >= 0:
        days = retention_ms / _MILLISECONDS_PER_DAY
        deletions.append((f"after {days:.3g} days", "retention.ms to -1"))
    if (retention_bytes := int(config.get("retention.bytes", -1))) >= 0:
        deletions.append((f"beyond {retention_bytes:,} bytes", "retention.bytes to -1"))
    if is_compacted(config):
        deletions.append(("by compaction", "cleanup.policy to delete"))
    status.warnings += [
        f"Kafka deletes the dead letters in {name} {condition}. Set the topic's {change}."
        for condition, change in deletions
    ]


def _check_group(status: BrokerStatus, group: str, offsets: list[GroupOffset]) -> None:
    if not offsets:
        return
    now = time()
    status.lag[group] = sum(offset.lag for offset in offsets)
    if retrying := [offset.metadata for offset in offsets if offset.metadata.retrying]:
        oldest_retry = min(metadata.retrying_since for metadata in retrying)
        status.retrying[group] = {
            "events": sum(metadata.retrying for metadata in retrying),
            "oldest_age_seconds": max(0, now - oldest_retry),
        }
    for offset in offsets:
        partition = f"{offset.topic}[{offset.partition}]"
        if offset.deleted_count:
            status.problems.append(
                Problem(
                    f"Kafka deleted {offset.deleted_count} records of {partition} before {group} "
                    "had finished them.",
                    "Start the consumer, and raise the topic's retention. To recover the deleted "
                    "events, read docs/consuming.md#watching-a-consumer.",
                )
            )
        if now - offset.metadata.lost_at < _LOSS_WARNING_SECONDS:
            lost_at = datetime.fromtimestamp(offset.metadata.lost_at, UTC)
            status.warnings.append(
                f"{group} may have missed events of {partition}. On {lost_at:%Y-%m-%d %H:%M} UTC "
                f"it found that {escape_unprintable(offset.metadata.lost)}."
            )


def _is_dead_letter_topic(topic: TopicDescription) -> bool:
    return topic.name == headers.get_dead_letter_topic_name(conf.source)
