"""Polls Kafka and feeds the workers. It never waits for a handler, so it stays in its group."""

import logging
import threading
from collections.abc import Callable, Sequence
from time import monotonic

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from django.db import Error, connections

from midaz_streaming import telemetry
from midaz_streaming.consumer import failures
from midaz_streaming.consumer.assignment import GAPS_METRIC, Assignment
from midaz_streaming.consumer.dead_letter_topic import DEAD_LETTERS_METRIC, DeadLetterWriter
from midaz_streaming.consumer.failures import Cause, Failure
from midaz_streaming.consumer.inbox import Inbox
from midaz_streaming.consumer.records import read_event
from midaz_streaming.consumer.registry import HandlerRegistry
from midaz_streaming.consumer.schedule import MAX_BATCH_BYTES, Record, Schedule
from midaz_streaming.consumer.snapshots import SnapshotLoader, SnapshotLoadError, read_snapshots
from midaz_streaming.consumer.stale_events import StaleEventFilter
from midaz_streaming.consumer.workers import Worker
from midaz_streaming.contract import headers
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.serialization import InvalidEvent
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.kafka.options import build_consumer_options
from midaz_streaming.logs import ErrorLog
from midaz_streaming.redaction import describe_error, escape_unprintable

logger = logging.getLogger("midaz_streaming")

# It is small because the sizes of the records are unknown until they are in memory.
_MAX_FETCH_COUNT = 64
_MAX_UNMATCHED_LABELS = 64
_POLL_SECONDS = 0.1
_COMMIT_INTERVAL_SECONDS = 1
_LEAVE_TIMEOUT_SECONDS = 10
# The limits of `is_healthy()`. A commit to an unresponsive broker can block the loop for minutes.
MAX_DATABASE_PAUSE_SECONDS = 60
_MAX_LOOP_SECONDS = 300


class ConsumerError(StreamingError):
    """The consumer can't continue in this process."""


class ConsumerRunner:
    """Runs one member of a consumer group.

    Args:
        registry: The group's handlers.
        group: The Kafka consumer group.
        sources: The producers whose topics to read.
        stop: Ends `run()` when it is set.
        using: The database alias of the inbox. By default, the routers decide.
        concurrency: The number of worker threads.
    """

    def __init__(
        self,
        registry: HandlerRegistry,
        group: str,
        sources: tuple[str, ...],
        stop: threading.Event,
        using: str | None = None,
        concurrency: int = 1,
    ) -> None:
        self._registry, self._group, self._sources, self._stop = registry, group, sources, stop
        self._topics = [headers.get_topic_name(source) for source in sources]
        options = build_consumer_options(group)
        self._consumer = Consumer(options | {"enable.partition.eof": True})
        self._schedule, self._error_log = Schedule(), ErrorLog()
        self._stop_workers = threading.Event()
        self._assignment = Assignment(self._consumer, self._schedule, group)
        inbox = Inbox(group, using)
        self._stale_filter = StaleEventFilter(inbox)
        self._dead_letters = DeadLetterWriter(
            group, self._schedule, self._error_log, self._stale_filter.exclude_dead_letter
        )
        self._workers = [
            Worker(
                inbox,
                self._stale_filter,
                self._schedule,
                self._dead_letters.add_letter,
                self._error_log,
                self._stop_workers,
                prunes_inbox=index == 0,
            )
            for index in range(concurrency)
        ]
        max_poll_seconds = int(options.get("max.poll.interval.ms", 0)) / 1000
        self._handler_timeout = max(failures.TIMEOUT_SECONDS, max_poll_seconds)
        self._commit_at = 0.0
        self._stalled_at = float("inf")
        self._missing_topics: set[str | None] = set()
        self._unmatched_keys: set[str] = set()

    @property
    def handled_count(self) -> int:
        """How many events the handlers have committed."""
        return sum(worker.handled_count for worker in self._workers)

    @property
    def duplicate_count(self) -> int:
        """How many events were ignored as duplicates, or as older than their entity's state."""
        return sum(worker.duplicate_count for worker in self._workers)

    @property
    def dead_letter_count(self) -> int:
        """How many records were dead-lettered."""
        return self._dead_letters.written_count

    def is_healthy(self) -> bool:
        """Whether the loop runs and the databases respond. The broker's state does not matter."""
        paused_since = self._schedule.paused_since
        if paused_since is not None and self._schedule.buffered_bytes:
            return monotonic() < paused_since + MAX_DATABASE_PAUSE_SECONDS
        return monotonic() < self._stalled_at

    def run(
        self,
        idle_exit: float | None,
        is_other_work_idle: Callable[[float], bool] = lambda seconds: True,
        snapshots: Sequence[SnapshotLoader] = (),
    ) -> None:
        """Load `snapshots`, and then consume until `stop` is set.

        Args:
            idle_exit: If not `None`, return after this many seconds without work.
            is_other_work_idle: Takes `idle_exit`, and must also be true for that return.
            snapshots: The snapshots to load before the topics are read.
        """
        self._register_metrics()
        for thread in (self._dead_letters, *self._workers):
            thread.start()
        try:
            for loader in snapshots:
                self._load_snapshot(loader)
            self._subscribe()
            while self._continue_loop():
                # A pause drops what librdkafka has prefetched, so wait briefly for capacity first.
                self._poll(pause=not self._schedule.wait_for_capacity(0.5))
                if idle_exit is None:
                    continue
                if self._is_idle(idle_exit) and is_other_work_idle(idle_exit):
                    break
        finally:
            self._shut_down()

    def _continue_loop(self) -> bool:
        """Record that the loop is alive, and return whether it should run another iteration."""
        if not self._dead_letters.is_alive():
            raise ConsumerError("The thread that writes dead letters has failed.")
        self._stalled_at = monotonic() + _MAX_LOOP_SECONDS
        return not (self._stop.is_set() or self._stop_workers.is_set() or self._list_hung_workers())

    def _load_snapshot(self, loader: SnapshotLoader) -> None:
        batches = loader.iter_records(self._registry.find_handlers)
        while not loader.is_complete and self._continue_loop():
            if self._schedule.wait_for_capacity(_POLL_SECONDS):
                if (records := next(batches, None)) is not None:
                    self._schedule.add_records(records)
                else:
                    self._stop.wait(_POLL_SECONDS)
            if monotonic() >= self._commit_at:
                self._commit_at = monotonic() + _COMMIT_INTERVAL_SECONDS
                try:
                    loader.save_progress(self._schedule.list_unfinished(loader.partition))
                except Error:  # The workers report it, and the next iteration retries.
                    connections.close_all()

    def _subscribe(self) -> None:
        """Join the group, unless the topics would be read without a part of their history."""
        started_at = monotonic()
        while self._continue_loop():
            try:
                snapshots = read_snapshots(self._group)
            except Error as error:
                self._stalled_at = started_at + MAX_DATABASE_PAUSE_SECONDS
                cause = describe_error(error)
                self._error_log.log_error_once("Paused until the database works: %s", cause)
                self._stop.wait(1)
                continue
            finally:
                connections.close_all()
            for source in snapshots.keys() & self._sources:
                if not snapshots[source].is_complete:
                    raise SnapshotLoadError(
                        f"The group {self._group} has loaded only a part of its snapshot of "
                        f"{source}. Run streaming_consume with the same --snapshot to resume."
                    )
            self._consumer.subscribe(
                self._topics,
                on_assign=self._assign_partitions,
                on_revoke=lambda _, partitions: self._assignment.revoke_partitions(partitions),
            )
            return

    def _assign_partitions(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._stale_filter.request_reload()
        self._assignment.assign_partitions(partitions)

    def _is_idle(self, seconds: float) -> bool:
        is_busy = self._schedule.buffered_bytes or any(map(Worker.get_busy_seconds, self._workers))
        idle_seconds = monotonic() - self._schedule.last_active_at
        return self._assignment.is_caught_up and not is_busy and idle_seconds > seconds

    def _list_hung_workers(self) -> list[Worker]:
        timeout = self._handler_timeout
        return [worker for worker in self._workers if worker.get_busy_seconds() > timeout]

    def _shut_down(self) -> None:
        """Finish the running handlers, and leave the other records to the next consumer."""
        self._stop_workers.set()
        self._schedule.close()
        hung_stack = ""
        try:
            for worker in self._workers:
                while worker.is_alive() and worker not in self._list_hung_workers():
                    worker.join(_POLL_SECONDS)
                    if worker.is_alive():
                        self._poll(pause=True)
            if hung_workers := self._list_hung_workers():
                # The others may only be waiting for the locks of the oldest.
                hung_stack = max(hung_workers, key=Worker.get_busy_seconds).abandon_attempt()
        finally:
            self._dead_letters.close()
            # librdkafka would wait minutes for a broker that hangs. The inbox covers a lost commit.
            leave_thread = threading.Thread(target=self._leave_group, daemon=True)
            leave_thread.start()
            leave_thread.join(_LEAVE_TIMEOUT_SECONDS)
        if hung_stack:
            logger.error("A handler hangs at:%s", hung_stack)
            raise ConsumerError(
                f"A handler has run for over {self._handler_timeout:.0f} s. Python can't stop a "
                "thread, so this process exits."
            )
        for worker in self._workers:
            if worker.fatal_error:
                raise worker.fatal_error

    def _leave_group(self) -> None:
        self._assignment.revoke_all_partitions()
        self._consumer.close()

    def _poll(self, *, pause: bool) -> None:
        self._assignment.set_paused(pause)
        if (first := self._consumer.poll(0 if pause else _POLL_SECONDS)) is None:
            self._assignment.rewind_recreated_topics(interval=3)
        else:
            rewound = self._assignment.rewind_recreated_topics(interval=0.25)
            # It is scheduled separately, because a rebalance may happen inside `consume()`.
            if (first.topic(), first.partition()) not in rewound:
                self._schedule_messages([first])
            fetch_count = min(_MAX_FETCH_COUNT, MAX_BATCH_BYTES // max(1, len(first)))
            self._schedule_messages(self._consumer.consume(max(1, fetch_count), 0))
        if monotonic() >= self._commit_at:
            self._assignment.commit_offsets()
            self._commit_at = monotonic() + _COMMIT_INTERVAL_SECONDS

    def _schedule_messages(self, messages: list[Message]) -> None:
        records, invalid_records = [], []
        for message in messages:
            if kafka_error := message.error():
                self._handle_kafka_error(message, kafka_error)
                continue
            if not (partition := self._assignment.advance_position(message)):
                continue
            try:
                event = read_event(message, self._sources)
            except InvalidEvent as error:
                records.append(Record(message, partition))
                invalid_records.append((records[-1], Failure.from_invalid_record(error)))
                continue
            if handlers := self._registry.find_handlers(event):
                is_reread = (event.offset or 0) < partition.metadata.rewound_from
                records.append(Record(message, partition, event, handlers, is_reread))
            else:
                self._skip_event(event)
        if records:
            self._schedule.add_records(records)
        for record, failure in invalid_records:
            self._dead_letters.add_letter(record, failure)

    def _handle_kafka_error(self, message: Message, error: KafkaError) -> None:
        if error.fatal():
            raise KafkaException(error)
        if error.code() == KafkaError._PARTITION_EOF:
            self._assignment.advance_position(message, is_end_marker=True)
        elif error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            self._error_log.log_error_once("Kafka reports: %s", escape_unprintable(error.str()))
        elif message.topic() not in self._missing_topics:
            self._missing_topics.add(message.topic())
            logger.warning("Waiting for the topic %s, which doesn't exist yet.", message.topic())

    def _skip_event(self, event: Event) -> None:
        self._schedule.last_active_at = monotonic()
        if len(self._unmatched_keys) < _MAX_UNMATCHED_LABELS:
            self._unmatched_keys.add(event.key)
        label = event.key if event.key in self._unmatched_keys else "other"
        telemetry.increment_counter("streaming_consumer_unmatched_total", event_key=label)
        if self._registry.matches_any_version(event):
            name = escape_unprintable(f"{label} {event.schema_version}")
            self._error_log.log_error_once("Skipping %s: no handler has that version.", name)

    def _register_metrics(self) -> None:
        # Prometheus can't see the first increase of a counter that it has not seen at zero.
        for cause in Cause:
            telemetry.increment_counter(DEAD_LETTERS_METRIC, 0, cause_kind=cause.value)
        for topic in self._topics:
            telemetry.increment_counter(GAPS_METRIC, 0, group=self._group, topic=topic)
        assignment = self._assignment
        self._register_gauge("streaming_consumer_lag", assignment.measure_lag)
        self._register_gauge("streaming_consumer_retrying", assignment.measure_retry_count)
        self._register_gauge(
            "streaming_consumer_oldest_retry_age_seconds", assignment.measure_retry_age
        )

    def _register_gauge(self, name: str, measure: Callable[[], float | None]) -> None:
        def read_values() -> dict[str, float]:
            value = measure()
            return {} if value is None else {self._group: value}

        telemetry.register_gauge(name, read_values, "group")
