"""This service's dead-letter topic, in Lerian's format: writing, importing and purging."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from uuid import UUID

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from django.db import Error, connections

from midaz_streaming import telemetry
from midaz_streaming.backends.kafka import REFUSALS
from midaz_streaming.conf import conf
from midaz_streaming.consumer.dead_letters import (
    HEADER_PREFIX,
    RESOLVED_STATES,
    DeadLetterResolver,
    build_dead_letter,
    get_dead_letters,
    store_dead_letter,
)
from midaz_streaming.consumer.failures import (
    Cause,
    Failure,
    format_error_location,
)
from midaz_streaming.consumer.records import HeaderPairs, decode_headers
from midaz_streaming.consumer.schedule import Record, Schedule
from midaz_streaming.contract import headers
from midaz_streaming.contract.serialization import serialize_time
from midaz_streaming.db.errors import is_conflict, is_disconnect
from midaz_streaming.db.sqlite_lock import DatabaseBusy
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.kafka.options import build_client_options, build_producer_options
from midaz_streaming.kafka.reader import TIMEOUT_SECONDS, TopicReader
from midaz_streaming.kafka.topics import TopicProvisioner
from midaz_streaming.logs import ErrorLog
from midaz_streaming.models import DeadLetterEvent, Resolution
from midaz_streaming.redaction import describe_error

logger = logging.getLogger("midaz_streaming")

DEAD_LETTERS_METRIC = "streaming_consumer_dlq_total"
_CLOSE_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.2
_RETRY_SECONDS = 1


class PurgeError(StreamingError):
    """The broker did not delete a purged letter from the dead-letter topic."""


class DeadLetterProducer:
    """Writes to the dead-letter topic synchronously. It calls `on_wait` while it waits."""

    def __init__(self, on_wait: Callable[[], None] = lambda: None) -> None:
        self.topic = headers.get_dead_letter_topic_name(conf.source)
        # After this monotonic time, a write fails instead of waiting.
        self.deadline = float("inf")
        self._on_wait = on_wait
        self._producer: Producer | None = None

    def poll(self) -> None:
        """Serve the client's callbacks, such as the one that renews an OAuth token."""
        if self._producer is not None:
            self._producer.poll(0)

    def write_record(
        self, key: bytes | None, value: bytes | None, header_pairs: HeaderPairs
    ) -> Message:
        """Return the record once the broker has it, or raise `KafkaException`."""
        if self._producer is None:
            # An offset moves on this write, so it is acknowledged whatever the settings say.
            self._producer = Producer(build_producer_options(consuming=True) | {"acks": -1})
        reports: list[tuple[KafkaError | None, Message]] = []
        try:
            self._producer.produce(
                self.topic,
                value,
                key,
                headers=list(header_pairs),
                on_delivery=lambda error, message: reports.append((error, message)),
            )
            while self._producer.flush(_POLL_SECONDS):
                self._on_wait()
                if monotonic() >= self.deadline:
                    self._producer.purge()
            [(error, report)] = reports
            if error is not None:
                raise KafkaException(error)
        except KafkaException as exception:
            if exception.args[0].code() not in REFUSALS:
                self._producer = None  # The error may be fatal for the client.
            raise
        report.set_headers(list(header_pairs))  # A delivery report has none.
        return report


class DeadLetterWriter(threading.Thread):
    """Writes each letter to the topic and to the table, and then finishes its record."""

    def __init__(
        self,
        group: str,
        schedule: Schedule,
        error_log: ErrorLog,
        on_written: Callable[[DeadLetterEvent], None],
    ) -> None:
        super().__init__(name="midaz-streaming-dead-letters", daemon=True)
        self.written_count = 0
        self._group, self._schedule = group, schedule
        self._error_log, self._on_written = error_log, on_written
        self._queue: SimpleQueue[tuple[Record, Failure] | None] = SimpleQueue()
        self._producer = DeadLetterProducer(on_wait=lambda: self._provisioner.poll())
        self._provisioner = TopicProvisioner([self._producer.topic], consuming=True)

    def add_letter(self, record: Record, failure: Failure) -> None:
        """Queue a letter. Only the records with the same ordering key wait for it."""
        self._queue.put((record, failure))

    def close(self) -> None:
        """Write the queued letters, for a few seconds at most, and end the thread."""
        self._producer.deadline = monotonic() + _CLOSE_TIMEOUT_SECONDS
        self._queue.put(None)
        self.join(3 * _CLOSE_TIMEOUT_SECONDS)  # A query may block for longer than the deadline.

    def run(self) -> None:
        with closing(self._provisioner):
            while True:
                self._provisioner.poll()
                self._producer.poll()
                try:
                    item = self._queue.get(timeout=_POLL_SECONDS)
                except Empty:
                    continue
                if item is None:
                    return
                self._process_letter(*item)

    def _process_letter(self, record: Record, failure: Failure) -> None:
        while record in record.partition.unfinished and monotonic() < self._producer.deadline:
            try:
                written_message = self._write_letter(record.message, failure)
            except KafkaException as error:
                self._error_log.log_error_once(
                    "Waiting until the dead-letter topic works: %s", describe_error(error)
                )
                self._provisioner.request_again()
                self._provisioner.poll()
                sleep(_RETRY_SECONDS)
                continue
            letter = build_dead_letter(written_message, is_imported=False)
            self._store_letter(letter)
            self._on_written(letter)
            self.written_count += 1
            telemetry.increment_counter(DEAD_LETTERS_METRIC, cause_kind=failure.cause.value)
            logger.error(
                "Dead-lettered %s[%s]@%s (%s): %s",
                *_get_origin(record.message),
                failure.cause,
                format_error_location(failure.error),
            )
            self._schedule.finish_records([record])

    def _write_letter(self, message: Message, failure: Failure) -> Message:
        """Write the largest copy that the broker accepts, so that no record blocks a partition."""
        original_headers = [
            (name, value)
            for name, value in decode_headers(message)
            if not name.startswith(HEADER_PREFIX)
        ]
        failure_headers = self._build_failure_headers(message, failure)
        omission_headers = _encode_headers(
            {"payload-omitted": "true", "payload-bytes": len(message.value() or b"")}
        )
        for value, header_pairs in (
            (message.value(), original_headers + failure_headers),
            (None, original_headers + failure_headers + omission_headers),
        ):
            try:
                return self._producer.write_record(message.key(), value, header_pairs)
            except KafkaException as error:
                if error.args[0].code() not in REFUSALS:
                    raise
        return self._producer.write_record(None, None, failure_headers + omission_headers)

    def _build_failure_headers(self, message: Message, failure: Failure) -> HeaderPairs:
        topic, partition, offset = _get_origin(message)
        is_codec = failure.cause is Cause.CODEC
        return _encode_headers(
            {
                "source-topic": topic,
                "source-partition": partition,
                "source-offset": offset,
                "cause-kind": failure.cause,
                "error-class": "serialization_error" if is_codec else "validation_error",
                "error-message": describe_error(failure.error),
                "retry-count": failure.retry_count,
                "first-failure-at": serialize_time(failure.first_failed_at),
                "producer-id": self._group,
            }
        )

    def _store_letter(self, letter: DeadLetterEvent) -> None:
        """Retry while the database is unavailable. `streaming_dlq` imports what is not stored."""
        while True:
            try:
                store_dead_letter(letter)
                return
            except Error as error:
                # A driver's message may quote the row.
                self._error_log.log_error_once(
                    "Could not store a dead letter in the database: %s", type(error).__name__
                )
                is_transient = (
                    isinstance(error, DatabaseBusy) or is_conflict(error) or is_disconnect(error)
                )
                if not is_transient or monotonic() >= self._producer.deadline:
                    return
                connections.close_all()
                sleep(_RETRY_SECONDS)
            finally:
                if self._queue.empty():
                    connections.close_all()


def import_dead_letters() -> None:
    """Store the letters that are on the topic and not in the table."""
    stored_fingerprints = set(get_dead_letters().values_list("fingerprint", flat=True))
    for _, letter in _read_topic():
        if letter.fingerprint not in stored_fingerprints:
            store_dead_letter(letter)


def purge_dead_letters(
    letters: Iterable[DeadLetterEvent], resolver: DeadLetterResolver
) -> list[DeadLetterEvent]:
    """Delete the payloads of the resolved `letters` from topic and table, and return those letters.

    Kafka can delete only the start of a partition. The unresolved letters there are first written
    again at its end, and the resolved ones remain in the table.

    Raises:
        PurgeError: The broker refused or failed a request. The table is unchanged.
    """
    purged_letters = []
    for letter in letters:
        if (state := resolver.get_state(letter)) in RESOLVED_STATES:
            resolver.resolve_letter(letter, Resolution(state))
            purged_letters.append(letter)
    if not purged_letters:
        return []
    try:
        _delete_from_topic({letter.fingerprint for letter in purged_letters})
    except KafkaException as error:
        raise PurgeError(
            f"The dead-letter topic could not be purged: {describe_error(error)}. A purge needs "
            "the Read, Write and Delete permissions on it."
        ) from None
    for letter in purged_letters:
        letter.details.pop("error-message", None)  # It may quote the payload.
        letter.is_purged = True
        get_dead_letters().filter(pk=letter.pk).update(
            record=b"", details=letter.details, is_purged=True
        )
    return purged_letters


def _delete_from_topic(fingerprints: set[UUID]) -> None:
    start_offsets = {
        letter.partition: letter.offset + 1
        for _, letter in _read_topic()
        if letter.fingerprint in fingerprints
    }
    if not start_offsets:
        return
    resolved_letters = get_dead_letters().exclude(resolution=Resolution.UNRESOLVED)
    resolved_fingerprints = set(resolved_letters.values_list("fingerprint", flat=True))
    producer = DeadLetterProducer()
    for message, letter in _read_topic(start_offsets):
        if letter.fingerprint not in resolved_fingerprints:
            producer.write_record(message.key(), message.value(), decode_headers(message))
    admin = AdminClient(build_client_options(consuming=True))
    admin.poll(0)  # Serves the OAuth callback.
    request = [TopicPartition(producer.topic, *position) for position in start_offsets.items()]
    for future in admin.delete_records(request, request_timeout=TIMEOUT_SECONDS).values():
        future.result()


def _read_topic(
    end_offsets: dict[int, int] | None = None,
) -> Iterator[tuple[Message, DeadLetterEvent]]:
    topic = headers.get_dead_letter_topic_name(conf.source)
    with TopicReader(topic, consuming=True) as reader:
        start_offsets = reader.get_start_offsets()
        for messages in reader.read_range(start_offsets, end_offsets or reader.get_end_offsets()):
            for message in messages:
                yield message, build_dead_letter(message, is_imported=True)


def _get_origin(message: Message) -> tuple[str | None, int, int | None]:
    """Return a record's topic, partition and offset. A snapshot's event has the partition -1."""
    partition = message.partition()
    return message.topic(), -1 if partition is None else partition, message.offset()


def _encode_headers(values: dict[str, object]) -> HeaderPairs:
    return [(HEADER_PREFIX + name, str(value).encode()) for name, value in values.items()]
