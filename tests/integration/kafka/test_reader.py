"""The topic reader, on Apache Kafka."""

from datetime import UTC, datetime

import pytest
from confluent_kafka import Producer, TopicPartition

from midaz_streaming.kafka.reader import TopicReader
from tests import wire

pytestmark = pytest.mark.slow


def read_values(reader, start_offsets, end_offsets):
    batches = reader.read_range(start_offsets, end_offsets)
    return [int(message.value()) for messages in batches for message in messages]


def test_reader_returns_offsets_and_ranges_despite_retention_and_markers(kafka, stream, configure):
    configure(**stream.settings)
    with TopicReader(stream.topic) as reader:
        assert (reader.list_partitions(), reader.get_end_offsets()) == ([], {})
    kafka.create_topic(stream.topic, 2, config={"retention.ms": "-1"})
    record = {"topic": stream.topic, "partition": 0}
    wire.write_records(
        stream.address,
        [record | {"value": str(index), "timestamp": (index + 1) * 1000} for index in range(6)],
    )
    producer = Producer({"bootstrap.servers": stream.address, "transactional.id": stream.source})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(**record, value="6")
    producer.commit_transaction(60)
    admin = kafka.create_admin_client()
    [deletion] = admin.delete_records([TopicPartition(stream.topic, 0, 2)]).values()
    deletion.result()

    with TopicReader(stream.topic) as reader:
        assert reader.get_start_offsets() == {0: 2, 1: 0}
        assert reader.get_offsets_for_time(datetime.fromtimestamp(5, UTC)) == {0: 4, 1: 0}
        assert read_values(reader, {0: 3}, {0: 5, 1: 0}) == [3, 4]
        assert read_values(reader, {}, {0: 8, 1: 0}) == [2, 3, 4, 5, 6]
        assert reader.get_end_offsets() == {0: 8, 1: 0}
        assert reader.get_retention_ms() == -1
        assert len(reader.get_topic_id()) == 22
