"""The contenders that consume. Each `run_` function returns its events a second.

Each does the same work, in one transaction with an inbox record, and commits as durably as
PostgreSQL does by default.
"""

import asyncio
import gc
import json
import logging
import time
from threading import Event, Lock, Timer

from django.conf import settings
from django.db import IntegrityError, connection, transaction
lazy from anyio.to_thread import current_default_thread_limiter
lazy from django_kafka.consumer import Consumer, Topics
lazy from django_kafka.topic import TopicConsumer
lazy from faststream import AckPolicy
lazy from faststream.confluent import KafkaBroker, KafkaMessage

from benchmarks.apps.inbox.models import Entry, InboxRecord
lazy from midaz_streaming.consumer.registry import HandlerRegistry
lazy from midaz_streaming.consumer.runner import ConsumerRunner

FAILING_SUBJECT = "failing"


class Workload:
    """A `call` handler waits 20 ms and writes a row, `write` only writes, `read` does neither."""

    def __init__(self, kind, event_count):
        self.kind = kind
        self.event_count = event_count
        self.finished = Event()
        self._handled_count = 0
        self._started_at = None
        self._untimed_count = 0
        self._lock = Lock()
        self._timeout = Timer(60, self.finished.set)
        self._timeout.start()
        with connection.cursor() as cursor:
            for table in connection.introspection.table_names():
                if "inbox" in table:
                    cursor.execute(f"TRUNCATE {table}")

    def handle_payloads(self, payloads):
        for payload in payloads:
            assert payload["operations"]
            if self.kind == "call":
                time.sleep(0.02)
            if payload["id"] == FAILING_SUBJECT:
                raise ConnectionError
            if self.kind != "read":
                Entry.objects.create(reference=payload["id"], amount=payload["amount"])
        with self._lock:
            self._handled_count += len(payloads)
            # The first tenth is not timed, because threads and connections start in it.
            if self._started_at is None and self._handled_count >= self.event_count // 10:
                self._started_at = time.perf_counter()
                self._untimed_count = self._handled_count
            if self._handled_count == self.event_count:
                self._seconds = time.perf_counter() - self._started_at
                self.finished.set()

    def compute_rate(self):
        self._timeout.cancel()
        assert self._handled_count == self.event_count, f"{self._handled_count} handled in 60 s"
        assert Entry.objects.count() == (0 if self.kind == "read" else self.event_count)
        return (self.event_count - self._untimed_count) / self._seconds


def _handle_once(group, headers, workload, payload):
    try:
        with transaction.atomic():
            InboxRecord.objects.create(
                group=group, source=headers["ce-source"], event_id=headers["ce-id"]
            )
            workload.handle_payloads([payload])
    except IntegrityError:
        pass


def run_ours(source, group, kind, event_count, concurrency):
    logging.getLogger("midaz_streaming").setLevel(logging.ERROR)
    gc.freeze()  # As streaming_consume does.
    gc.set_threshold(100_000)
    workload = Workload(kind, event_count)
    registry = HandlerRegistry()
    if kind == "read":
        register = registry.handler("transaction.*", batch=True)
        register(lambda events: workload.handle_payloads([event.data for event in events]))
    else:
        register = registry.handler("transaction.*")
        register(lambda event: workload.handle_payloads([event.data]))
    ConsumerRunner(registry, group, (source,), workload.finished, concurrency=concurrency).run(None)
    return workload.compute_rate()


def run_django_kafka(source, group, kind, event_count):
    workload = Workload(kind, event_count)

    class LedgerTopic(TopicConsumer):
        name = f"lerian.streaming.{source}"

        def consume(self, msg):
            headers = {name: value.decode() for name, value in msg.headers()}
            _handle_once(group, headers, workload, json.loads(msg.value()))

    class LedgerConsumer(Consumer):
        topics = Topics(LedgerTopic())
        config = {
            "group.id": group,
            "auto.offset.reset": "earliest",
            "enable.auto.offset.store": False,
            "fetch.queue.backoff.ms": 20,
        }

    LedgerConsumer().start(workload.finished)
    return workload.compute_rate()


def run_faststream_workers(source, group, kind, event_count, worker_count):
    """FastStream allows workers only if it commits offsets first, and keeps no order among them."""
    workload = Workload(kind, event_count)

    def handle_message(payload, message: KafkaMessage):
        _handle_once(group, message.headers, workload, payload)

    return _run_faststream(source, group, workload, handle_message, max_workers=worker_count)


def run_faststream_batches(source, group, kind, event_count):
    workload = Workload(kind, event_count)

    def handle_batch(payloads, message: KafkaMessage):
        payloads_by_id = {
            headers["ce-id"]: payload
            for headers, payload in zip(message.batch_headers, payloads, strict=True)
        }
        with transaction.atomic():
            duplicates = InboxRecord.objects.filter(
                group=group, source=source, event_id__in=list(payloads_by_id)
            )
            for event_id in duplicates.values_list("event_id", flat=True):
                del payloads_by_id[event_id]
            InboxRecord.objects.bulk_create(
                InboxRecord(group=group, source=source, event_id=event_id)
                for event_id in payloads_by_id
            )
            workload.handle_payloads(list(payloads_by_id.values()))

    options = {"batch": True, "max_records": 1000, "ack_policy": AckPolicy.NACK_ON_ERROR}
    return _run_faststream(source, group, workload, handle_batch, **options)


def _run_faststream(source, group, workload, subscriber, **options):
    broker = KafkaBroker(settings.BROKERS, logger=None, config={"fetch.queue.backoff.ms": 20})
    topic = f"lerian.streaming.{source}"
    broker.subscriber(topic, group_id=group, auto_offset_reset="earliest", **options)(subscriber)

    async def run_broker():
        current_default_thread_limiter().total_tokens = 1000  # The default caps the workers at 40.
        await broker.start()
        await asyncio.to_thread(workload.finished.wait)
        await broker.stop()

    asyncio.run(run_broker())
    return workload.compute_rate()
