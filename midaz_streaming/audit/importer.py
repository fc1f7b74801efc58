"""Fills the event log from the topic, with the events that were delivered without an entry.

Version 0.2.0 wrote no entries, and neither does a process with the outbox off. The checkpoint of
a topic records how far it has been imported, and whether retention deleted records before that.
"""

import atexit
from collections.abc import Callable, Sequence
from math import inf
from threading import Event as Flag
from threading import Thread
from time import sleep, time
from typing import Any

import msgspec
from django.db import connections, reset_queries
lazy from confluent_kafka import Message

from midaz_streaming.audit.report import AuditError
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.contract.decode import decode_record
from midaz_streaming.contract.event import Event
from midaz_streaming.contract.ordering import hash_ordering_key, list_ordering_keys
from midaz_streaming.contract.serialization import InvalidEvent
from midaz_streaming.db.clock import monotonic
from midaz_streaming.db.sqlite_lock import acquire_write_lock
from midaz_streaming.logs import ErrorLog
from midaz_streaming.models import EventLogCheckpoint
from midaz_streaming.outbox import event_log
from midaz_streaming.outbox.relay import Relay
from midaz_streaming.outbox.repository import OutboxRepository
from midaz_streaming.redaction import describe_error
lazy from midaz_streaming.audit.history import History
lazy from midaz_streaming.backends.kafka import KafkaBackend
lazy from midaz_streaming.kafka.reader import Offsets, TopicReader
lazy from midaz_streaming.ops import databases

# The migration inserts a checkpoint under this name if events were published before the log.
_UPGRADE_MARKER = ""
# A rolling deploy is assumed to be over once no event has lacked a sequence for this long.
_UPGRADE_PERIOD_MS = 7 * 86_400_000
_IMPORT_INTERVAL_SECONDS = 60
# Processes that exit sooner than this never start an import.
_START_DELAY_SECONDS = 2


class Checkpoint(msgspec.Struct):
    """The state of a topic's import. Times are in milliseconds since the epoch."""

    topic_id: str = ""
    offsets: dict[int, int] = {}
    # A row that was created before this time may have had events that the log lacks.
    complete_since: int | None = None
    # Whether records are known to have been deleted before they were imported.
    has_gap: bool = False
    last_unsequenced_time: int = 0
    is_finished: bool = False


def is_upgraded(alias: str) -> bool:
    """Return whether the database published events before it had an event log."""
    return EventLogCheckpoint.objects.using(alias).filter(topic=_UPGRADE_MARKER).exists()


def decode_message(message: Message) -> Event | None:
    """Return the event of a record, or `None` if it is not a valid event of this source."""
    try:
        event = decode_record(
            message.headers() or (),  # type: ignore[arg-type]
            message.value(),
            message.topic() or "",
            message.key(),
        )
    except InvalidEvent:
        return None
    event.partition, event.offset = message.partition(), message.offset()
    return event if event.source == conf.source else None


def get_entry_id(event: Event) -> str:
    """Return the id of an event's entry, which differs from `event.id` unless that is a UUID."""
    return str(event_log.to_entry_id(event.id))


def _hash_event_ordering_key(event: Event) -> int:
    """Return the ordering key of an event's outbox row, as far as the event shows it."""
    tenant, resource, root_id = list_ordering_keys(event)[-1]
    return hash_ordering_key(resource, root_id, tenant=tenant if conf.tenant_context else "")


class TopicImporter:
    """Imports the configured source's topic into the event log of the first of `aliases`."""

    def __init__(self, aliases: Sequence[str]) -> None:
        self._aliases = aliases
        self._topic = headers.get_topic_name(conf.source)
        self._checkpoints = EventLogCheckpoint.objects.using(aliases[0])
        state = self._checkpoints.filter(topic=self._topic).values_list("state", flat=True).first()
        self.checkpoint = msgspec.json.decode(state or "{}", type=Checkpoint)
        # Whether events may reach the topic without an entry.
        self.is_required = not conf.outbox or (
            any(map(is_upgraded, aliases)) and not self.checkpoint.is_finished
        )
        self.imported_count = 0

    def import_new_records(self, reader: TopicReader, on_batch: Callable[[], object]) -> None:
        """Import the records from the checkpoint to the current end offsets."""
        checkpoint, now = self.checkpoint, int(time() * 1000)
        end_offsets = reader.get_end_offsets()
        if checkpoint.complete_since is None:
            checkpoint.last_unsequenced_time = now
        self._record_gaps(reader, end_offsets, now)
        for messages in reader.read_range(checkpoint.offsets, end_offsets):
            events = self.import_messages(messages)
            if any(not event.sequence for event in events):
                checkpoint.last_unsequenced_time = now
            for message in messages:
                checkpoint.offsets[message.partition() or 0] = (message.offset() or 0) + 1
            self._save_checkpoint()
            on_batch()
        checkpoint.offsets = end_offsets
        if conf.outbox and now > checkpoint.last_unsequenced_time + _UPGRADE_PERIOD_MS:
            checkpoint.is_finished, self.is_required = True, False
        self._save_checkpoint()

    def assume_unreadable_topic(self) -> None:
        """Treat all earlier events as unknown, for a backend that has no topic to read."""
        if self.checkpoint.complete_since is None or not conf.outbox:
            self.checkpoint.complete_since, self.checkpoint.has_gap = int(time() * 1000), True
        if conf.outbox:
            self._save_checkpoint()

    def import_messages(self, messages: Sequence[Message]) -> list[Event]:
        """Add an entry for each valid event that has none, and return all the valid events."""
        imports = [
            event_log.ImportedEvent(event, message.timestamp()[1], _hash_event_ordering_key(event))
            for message in messages
            if (event := decode_message(message))
        ]
        events = [imported.event for imported in imports]
        alias, *other_aliases = self._aliases
        if other_aliases:
            entries = History(other_aliases).find_entries([get_entry_id(event) for event in events])
            logged_ids = {entry.event_id for entry in entries}
            imports = [item for item in imports if get_entry_id(item.event) not in logged_ids]
        with acquire_write_lock(connections[alias], wait=True):
            self.imported_count += event_log.EventLog(alias, conf.source).add_imported(imports)
        return events

    def _record_gaps(self, reader: TopicReader, end_offsets: Offsets, now: int) -> None:
        """Move `complete_since` past any records that were deleted before they were imported."""
        checkpoint = self.checkpoint
        topic_id = reader.get_topic_id() if end_offsets else ""
        gap_times = []
        if topic_id != checkpoint.topic_id:
            if checkpoint.topic_id:
                gap_times.append(now)
            checkpoint.topic_id, checkpoint.offsets = topic_id, {}
        first_times = []
        for partition, start in reader.get_start_offsets().items():
            end = end_offsets.get(partition, 0)
            if checkpoint.offsets.get(partition, 0) > end:  # The broker has truncated it.
                checkpoint.offsets[partition] = start
            has_gap = start > checkpoint.offsets.get(partition, 0)
            if has_gap or checkpoint.complete_since is None:
                messages = next(reader.read_range({partition: start}, {partition: end}), None)
                first_times.append(messages[0].timestamp()[1] if messages else now)
                if has_gap:
                    gap_times.append(first_times[-1])
        if checkpoint.complete_since is None:
            # The topic may have been deleted and recreated before its first record.
            checkpoint.complete_since = min(first_times, default=now)
        checkpoint.complete_since = max([checkpoint.complete_since, *gap_times])
        checkpoint.has_gap = checkpoint.has_gap or bool(gap_times)

    def _save_checkpoint(self) -> None:
        """Store the checkpoint. If two importers race, the later one only repeats some work."""
        state = msgspec.json.encode(self.checkpoint).decode()
        with acquire_write_lock(connections[self._aliases[0]], wait=True):
            if not self._checkpoints.filter(topic=self._topic).update(state=state):
                checkpoint = EventLogCheckpoint(topic=self._topic, state=state)
                self._checkpoints.bulk_create([checkpoint], ignore_conflicts=True)


class BackgroundImport:
    """A relay's periodic task that imports the topic after an upgrade, in the lease holder."""

    is_busy = False

    def __init__(self, relay: Relay) -> None:
        self.run_at = monotonic() + _START_DELAY_SECONDS
        self._relay = relay
        self._errors = ErrorLog()
        self._thread: Thread | None = None
        self._stop = Flag()

    def run(self, repository: OutboxRepository | None) -> None:
        """Start an import on its own thread, unless one is running or none is required."""
        self.run_at = monotonic() + _IMPORT_INTERVAL_SECONDS
        if repository is None or not self._relay.poller.is_leader:
            self.run_at = monotonic() + _START_DELAY_SECONDS
        elif not is_upgraded(self._relay.using):
            self.run_at = inf
        elif self._thread is None or not self._thread.is_alive():
            self._thread = Thread(target=self._import_topic, name="midaz-import", daemon=True)
            self._thread.start()

    def _import_topic(self) -> None:
        atexit.register(self._stop_thread)
        try:
            importer = TopicImporter(databases.list_outbox_databases())
            if importer.is_required:
                with TopicReader(self._relay.topic) as reader:
                    importer.import_new_records(reader, self._check_for_stop)
            else:
                self.run_at = inf
        except AuditError:
            pass  # The next lease holder continues from the checkpoint.
        except Exception as error:
            self._errors.log_error_once(
                "The event log can't be filled from %s, which must happen before Kafka deletes "
                "its records. This will be retried: %s",
                self._relay.topic,
                describe_error(error),
            )
        finally:
            atexit.unregister(self._stop_thread)
            connections.close_all()

    def _check_for_stop(self) -> None:
        reset_queries()
        sleep(0)  # Under gevent, nothing else runs unless this thread yields.
        if self._stop.is_set() or not self._relay.poller.is_leader:
            raise AuditError("The import was stopped.")

    def _stop_thread(self) -> None:
        self._stop.set()
        if self._thread is not None:
            self._thread.join(1)


def attach_background_import(relay: Relay, **kwargs: Any) -> None:
    """Receive `relay_created`, and add the import to a relay of the configured Kafka topic."""
    is_own_topic = relay.topic == headers.get_topic_name(conf.source)
    if relay.stores and is_own_topic and issubclass(relay.backend_class, KafkaBackend):
        relay.periodic_tasks.append(BackgroundImport(relay))
