"""The Kafka backend."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from midaz_streaming.backends.base import Backend, Done, Refused
from midaz_streaming.backends.kafka_topic import (
    KafkaDeliveryError,
    TopicState,
    describe_kafka_error,
)
from midaz_streaming.conf import conf
from midaz_streaming.contract.event import Event
from midaz_streaming.db.clock import monotonic
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.kafka.options import (
    build_producer_options,
    find_option_errors,
    find_security_errors,
)

logger = logging.getLogger("midaz_streaming")

# The record causes these errors. Any other is the broker's or the network's, and is retried.
REFUSALS = frozenset(
    (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE, KafkaError.INVALID_RECORD)
)
# The producer was dropped, so the record goes to the next one.
_ABANDONED = frozenset((KafkaError._FATAL, KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT))
_ANY_PARTITION = -1
# Metadata is read when the producer's queue has not been empty for this long.
_METADATA_INTERVAL_SECONDS = 0.3
_MAX_RESTART_DELAY_SECONDS = 5

type _Send = tuple[Event, Done]


class KafkaBackend(Backend):
    """Sends through librdkafka. Connects on the relay's thread, once there is an event."""

    def __init__(self) -> None:
        self._options = build_producer_options()
        self._unrouted: deque[_Send] = deque()
        self._topic: TopicState | None = None
        self._channels: list[_ProducerChannel] = []

    @classmethod
    def check(cls) -> list[str]:
        return find_security_errors() or find_option_errors()

    def send(self, event: Event, done: Done) -> None:
        if self._channels:
            self._channels[0].send_event(event, done)
        else:
            self._unrouted.append((event, done))

    def poll(self) -> None:
        while self._unrouted:
            if not self._channels:
                self._create_channels(self._unrouted[0][0].topic)
            self.send(*self._unrouted.popleft())
        if self._topic:
            self._topic.poll()
        for channel in self._channels:
            channel.poll()

    def _create_channels(self, topic_name: str) -> None:
        options = self._options
        is_murmur2 = options["partitioner"] == "murmur2_random"
        self._topic = topic = TopicState(topic_name, can_predict_partitions=is_murmur2)
        # The broker refuses a batch as a whole, so its records are retried one by one.
        single = _ProducerChannel(
            options | {"batch.num.messages": 1},
            topic,
            lambda _, done, error: done(Refused(error.str())),
        )
        batched = _ProducerChannel(
            options, topic, lambda event, done, _: single.send_event(event, done)
        )
        self._channels = [batched, single]

    def flush(self, timeout: float) -> None:
        if self._channels:
            self._channels[0].poll(timeout)

    def get_error(self) -> Exception | None:
        return self._topic.get_error() if self._topic else None

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        if self._topic:
            self._topic.close()
        self._channels, self._topic = [], None
        _fail_sends(self._unrouted, _build_close_error())


def _build_close_error() -> Exception:
    return TimeoutError("the process closed before the broker answered")


def _fail_sends(sends: deque[_Send], error: Exception) -> None:
    for _ in range(len(sends)):
        _, done = sends.popleft()
        done(error)


class _ProducerLogger(logging.LoggerAdapter[logging.Logger]):
    """Receives librdkafka's log lines, whose arguments are a facility, a client and a text."""

    def __init__(self, target: logging.Logger, topic: TopicState) -> None:
        super().__init__(target)
        self._topic = topic

    def log(self, level: int, msg: object, *args: Any, **kwargs: Any) -> None:
        facility = args[0] if args else ""
        if facility == "FAIL":  # A disconnection is only logged, and not passed to `error_cb`.
            self._topic.record_error(KafkaError(KafkaError._TRANSPORT, args[-1]))  # noqa: SLF001
        if facility != "FATAL":  # Each new producer would repeat what the sender logs once.
            self.logger.log(level, msg, *args, **kwargs)


class _ProducerChannel:
    """One producer, replaced after a fatal error, and the events that it can't take yet.

    `send_event` may be called from any thread, and the other methods from the relay's.
    """

    def __init__(
        self,
        options: dict[str, Any],
        topic: TopicState,
        on_refused: Callable[[Event, Done, KafkaError], None],
    ) -> None:
        self._options, self._topic, self._on_refused = options, topic, on_refused
        self._expects_offset = str(options.get("request.required.acks", options["acks"])) != "0"
        self._producer: Producer | None = None
        self._is_open = False  # Whether the producer has read the metadata of the ready topic.
        self._queued: deque[_Send] = deque()
        # Events for a partition that the producer's metadata doesn't have.
        self._misrouted: list[_Send] = []
        self._idle_at = monotonic()  # When the channel last had no events.
        self._fatal_count = 0  # Consecutive fatal errors.
        self._restart: tuple[float, Exception] | None = None

    def send_event(self, event: Event, done: Done) -> None:
        """Produce `event`, or queue it until the producer can take it."""
        if self._queued or not self._produce_event(event, done):
            self._queued.append((event, done))

    def poll(self, flush_timeout: float = 0) -> None:
        """Produce the queued events and process reports, after flushing for `flush_timeout`."""
        if (producer := self._producer) is None and (producer := self._start_producer()) is None:
            return
        if not self._is_open:
            self._wait_for_topic(producer)
        while self._queued and self._produce_event(*self._queued[0]):
            self._queued.popleft()
        try:
            if flush_timeout:
                producer.flush(flush_timeout)
            while producer.poll(0):
                pass
        except KafkaException as exception:
            error = exception.args[0]
            if not (error.fatal() or error.code() == KafkaError._FATAL):
                raise
            self._handle_fatal_error(error)
        else:
            self._check_partitions(producer)

    def close(self) -> None:
        """Fail every event that has no report yet."""
        self._drop_producer()
        _fail_sends(self._queued, _build_close_error())

    def _start_producer(self) -> Producer | None:
        self._idle_at = monotonic()
        if not self._queued:
            return None
        if self._restart and monotonic() < self._restart[0]:
            _fail_sends(self._queued, self._restart[1])
            return None
        callbacks = {
            "error_cb": self._handle_client_error,
            "logger": _ProducerLogger(self._options["logger"], self._topic),
        }
        try:
            self._producer = producer = Producer(self._options | callbacks)
        except Exception as error:  # The project's token callback can raise anything.
            _fail_sends(self._queued, error)
            return None
        # A producer with no broker connected waits half a second before it asks for its id. This
        # lookup finds the brokers, and the one in `_wait_for_topic` connects to them.
        self._topic.refresh_metadata(producer)
        return producer

    def _wait_for_topic(self, producer: Producer) -> None:
        if self._topic.is_ready:
            self._topic.refresh_metadata(producer)
            self._is_open = True
        elif monotonic() > self._idle_at + conf.record_delivery_timeout_s:
            self._idle_at = monotonic()
            timeout = KafkaError(KafkaError._MSG_TIMED_OUT)  # noqa: SLF001
            _fail_sends(self._queued, self._topic.record_failure(timeout, None))

    def _produce_event(self, event: Event, done: Done) -> bool:
        """Return False if the event has to stay queued."""
        if (producer := self._producer) is None or not self._is_open:
            return False
        try:
            if self._topic.has_faults:
                self._topic.check_event(event)
            producer.produce(
                event.topic,
                event.body,
                event.partition_key,
                _ANY_PARTITION if event.partition is None else event.partition,
                on_delivery=partial(self._handle_report, event, done),
                headers=event.headers,  # type: ignore[arg-type]
            )
        except BufferError:
            return False
        except StreamingError as error:
            done(error.with_traceback(None))
        except KafkaException as exception:
            if exception.args[0].code() == KafkaError._FATAL:
                return False
            self._handle_report(event, done, exception.args[0], None)
        return True

    def _handle_report(
        self, event: Event, done: Done, error: KafkaError | None, message: Message | None
    ) -> None:
        if error is None and message is not None:
            offset = message.offset()
            if offset is None and self._expects_offset:
                # librdkafka can take a later batch's success for this one's. But a broker accepts
                # any batch from a producer that is new to it, also after refusing an earlier one.
                self._queued.append((event, done))
                return
            event.partition, event.offset = message.partition(), offset
            self._fatal_count = 0
            self._topic.record_success(event.partition)
            done(None)
            return
        assert error is not None
        if error.code() in REFUSALS:
            self._on_refused(event, done, error)
        elif error.code() in _ABANDONED:
            self._queued.append((event, done))
        elif error.name() == "_UNKNOWN_PARTITION" and event.partition is not None:
            self._misrouted.append((event, done))
        else:
            partition = None if message is None else message.partition()
            done(self._topic.record_failure(error, partition))

    def _handle_client_error(self, error: KafkaError) -> None:
        self._topic.record_error(error)
        if project_callback := self._options.get("error_cb"):
            project_callback(error)

    def _handle_fatal_error(self, error: KafkaError) -> None:
        """Replace the producer: at once after the first error, and then with backoff."""
        self._topic.record_error(error)
        message = describe_kafka_error(error)
        if not self._fatal_count:
            logger.info("Replacing the Kafka producer after a fatal error: %s", message)
        if self._fatal_count:
            delay = min(2 ** (self._fatal_count - 1), _MAX_RESTART_DELAY_SECONDS)
            self._restart = monotonic() + delay, KafkaDeliveryError(message)
        self._fatal_count += 1
        self._drop_producer()

    def _check_partitions(self, producer: Producer) -> None:
        """Read the metadata while events are delayed, and reroute those that it explains."""
        now, topic = monotonic(), self._topic
        if not (self._queued or len(producer)):
            self._idle_at = now
        is_delayed = now > self._idle_at + _METADATA_INTERVAL_SECONDS
        if not (self._is_open and (is_delayed or self._misrouted or topic.leaderless_partitions)):
            return
        # A lookup that times out blocks this thread, so there are fewer during an outage.
        interval = _METADATA_INTERVAL_SECONDS if topic.last_error is None else 1
        if now < topic.refreshed_at + interval:
            return
        known_leaderless = topic.leaderless_partitions
        has_metadata = topic.refresh_metadata(producer)
        misrouted, self._misrouted = self._misrouted, []
        for event, done in misrouted:
            if has_metadata and (event.partition or 0) >= topic.partition_count:
                event.partition = None  # The topic was created again, with fewer partitions.
            self._queued.append((event, done))
        is_partial = len(topic.leaderless_partitions) < topic.partition_count
        if len(producer) and is_partial and topic.leaderless_partitions - known_leaderless:
            # The records of one partition can't be purged alone.
            with suppress(KafkaException):
                producer.flush(0.05)
            self._drop_producer()

    def _drop_producer(self) -> None:
        """Purge the producer, which queues each of its records again, and free it."""
        producer, self._producer, self._is_open = self._producer, None, False
        for _ in range(100):
            if producer is None or not len(producer):
                break
            with suppress(KafkaException):
                producer.purge()
                producer.poll(0.01)
        self._queued += self._misrouted
        self._misrouted = []
