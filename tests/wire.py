"""A plain Kafka client, which shares no code with the app."""

import json
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition


class WireRecord(NamedTuple):
    headers: dict
    key: bytes
    value: bytes
    partition: int
    offset: int

    @property
    def data(self):
        return json.loads(self.value)

    @property
    def id(self):
        return self.headers["ce-id"]

    @property
    def summary(self):
        return self.headers["ce-eventtype"], self.headers.get("ce-subject")


def read_records(address, topic):
    """Return all that the topic holds now, also beside producers that add more."""
    options = {
        "group.id": str(uuid.uuid4()),
        "enable.auto.commit": False,
        "log_level": 0,
        "fetch.wait.max.ms": 10,
        "fetch.queue.backoff.ms": 10,
    }
    consumer = Consumer({"bootstrap.servers": address, **options})
    try:
        partitions = consumer.list_topics(topic, timeout=30).topics[topic].partitions
        assignment = [TopicPartition(topic, index, OFFSET_BEGINNING) for index in partitions]
        offsets = {item.partition: _get_offset_range(consumer, item) for item in assignment}
        count = sum(map(len, offsets.values()))
        consumer.assign(assignment)
        records, deadline = [], time.monotonic() + 120
        while len(records) < count:
            assert time.monotonic() < deadline
            records += [
                _convert_message(message)
                for message in consumer.consume(min(count - len(records), 10_000), 1)
                if message.error() or message.offset() in offsets[message.partition()]
            ]
        return records
    finally:
        consumer.close()


def _get_offset_range(consumer, partition):
    for _ in range(50):
        with suppress(KafkaException):  # A partition has no leader just after it is made.
            return range(*consumer.get_watermark_offsets(partition, timeout=30))
        time.sleep(0.1)
    raise AssertionError(f"{partition} has no leader")


def _convert_message(message):
    assert not message.error(), message.error()
    headers = {
        name: value and value.decode(errors="replace") for name, value in message.headers() or []
    }
    return WireRecord(
        headers, message.key(), message.value(), message.partition(), message.offset()
    )


def deduplicate_records(records):
    return list({record.id: record for record in records}.values())


def build_midaz_record(source, key, event_id, data=None, **changes):
    """Write a record by hand, as Midaz sends it. A change to None leaves that header out."""
    resource, event = key.split(".")
    attributes = {
        "specversion": "1.0",
        "id": str(event_id),
        "source": source,
        "type": f"studio.lerian.{source}.{key}",
        "time": "2026-10-05T14:03:07.123456789Z",
        "schemaversion": "1.0.0",
        "resourcetype": resource,
        "eventtype": event,
        "subject": "subject",
        "datacontenttype": "application/json",
        "tenantid": "default",
    } | changes
    return {
        "topic": f"lerian.streaming.{source}",
        "key": attributes["tenantid"],
        "value": json.dumps(data or {}, ensure_ascii=False).encode(),
        "headers": [
            (f"ce-{name}", value.encode() if isinstance(value, str) else value)
            for name, value in attributes.items()
            if value is not None
        ],
    }


def write_records(address, records):
    options = {
        "partitioner": "murmur2_random",
        "message.max.bytes": 5_000_000,
        "compression.type": "lz4",
    }
    producer, errors = Producer({"bootstrap.servers": address, **options}), []
    for record in records:
        producer.poll(0)
        while len(producer) > 50_000:
            producer.poll(0.05)
        producer.produce(**record, on_delivery=lambda error, _: error and errors.append(error))
    assert (producer.flush(60), errors) == (0, [])
