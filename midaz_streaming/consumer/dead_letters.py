"""The table of dead letters: storing a letter, and its state, replay and discard."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from time import time
from typing import Any
from uuid import UUID

import msgspec
from confluent_kafka import TIMESTAMP_CREATE_TIME, Message
from django.db import connections, router
from django.db.models import QuerySet

from midaz_streaming.consumer.groups import list_consumer_groups
from midaz_streaming.consumer.inbox import (
    CommitCallbackError,
    Inbox,
    compute_expiry_ms,
    compute_uuid,
    parse_sequence,
)
from midaz_streaming.consumer.records import (
    HeaderPairs,
    decode_headers,
    decode_message,
    read_event,
)
from midaz_streaming.consumer.registry import Handler
from midaz_streaming.contract import headers
from midaz_streaming.contract.serialization import InvalidEvent
from midaz_streaming.db.sqlite_lock import acquire_write_lock
from midaz_streaming.exceptions import StreamingError
from midaz_streaming.models import DeadLetterEvent, Resolution
from midaz_streaming.redaction import describe_error, escape_unprintable

HEADER_PREFIX = "x-lerian-dlq-"
_MAX_TEXT_LENGTH = 4096

type _StoredRecord = tuple[bytes | None, bytes | None, HeaderPairs, int]


class DeadLetterState(StrEnum):
    """The state of a dead letter, from its resolution and from the inbox."""

    OPEN = "open"
    # The group has handled a later state of the entity, which a replay would overwrite.
    SUPERSEDED = "superseded"
    # The inbox does not reach back far enough to show whether the letter is superseded.
    UNVERIFIED = "unverified"
    HANDLED = "handled"
    DISCARDED = "discarded"


RESOLVED_STATES = (DeadLetterState.HANDLED, DeadLetterState.DISCARDED)
FORCEABLE_STATES = (DeadLetterState.SUPERSEDED, DeadLetterState.UNVERIFIED)


class ReplayError(StreamingError):
    """A dead letter can't be replayed, or its handler failed again."""


class _SupersededError(StreamingError):
    """Rolls back a replay during which a consumer handled a later event of the entity."""


def get_dead_letters() -> QuerySet[DeadLetterEvent]:
    """Return all dead letters, oldest first, without loading their records."""
    using = router.db_for_write(DeadLetterEvent)
    return DeadLetterEvent.objects.using(using).defer("record").order_by("id")


def build_dead_letter(message: Message, *, is_imported: bool) -> DeadLetterEvent:
    """Return an unsaved row for `message`, a record of the dead-letter topic."""
    header_pairs = decode_headers(message)
    header_texts = {name: _decode_text(value) for name, value in header_pairs}
    details = {
        escape_unprintable(name.removeprefix(HEADER_PREFIX)): text
        for name, text in header_texts.items()
        if name.startswith(HEADER_PREFIX)
    }
    timestamp_ms = message.timestamp()[1]
    letter = DeadLetterEvent(
        partition=message.partition() or 0,
        offset=message.offset() or 0,
        is_imported=is_imported,
        group=details.get("producer-id", ""),
        cause=details.get("cause-kind", ""),
        first_failed_at=timestamp_ms,
        details=details,
        event_id=header_texts.get(headers.ID, ""),
    )
    with suppress(ValueError, OverflowError):
        first_failed_at = datetime.fromisoformat(details.get("first-failure-at", ""))
        letter.first_failed_at = int(first_failed_at.timestamp() * 1000)
    with suppress(InvalidEvent):
        event, inbox = decode_message(message), Inbox(letter.group)
        letter.event_id, letter.event_key = event.id, event.key
        letter.subject, letter.tenant_id = event.subject, event.tenant_id
        letter.inbox_id = UUID(inbox.compute_id(event))
        letter.entity, letter.sequence = inbox.compute_entity(event), parse_sequence(event)
    # A record that has no headers of ours is identified by its own position.
    origin = [details.get(f"source-{name}", letter.position) for name in ("partition", "offset")]
    identity = [letter.group, details.get("source-topic", ""), *origin, letter.event_id]
    letter.fingerprint = UUID(compute_uuid("\n".join(identity)))
    record: _StoredRecord = message.key(), message.value(), header_pairs, timestamp_ms
    letter.record = msgspec.msgpack.encode(record)
    return letter


def store_dead_letter(letter: DeadLetterEvent) -> None:
    """Insert `letter`, unless the table has another copy of it."""
    letters = get_dead_letters()
    with acquire_write_lock(connections[letters.db], wait=True):
        letters.bulk_create([letter], ignore_conflicts=True)


def load_message(letter: DeadLetterEvent) -> Message:
    """Return the record of `letter`, which must not be purged, under its original topic."""
    encoded = get_dead_letters().values_list("record", flat=True).get(pk=letter.pk)
    key, value, header_pairs, timestamp_ms = msgspec.msgpack.decode(encoded)
    return Message(
        topic=letter.details.get("source-topic", ""),
        key=key,
        value=value,
        headers=list(map(tuple, header_pairs)),
        timestamp=(TIMESTAMP_CREATE_TIME, timestamp_ms),
    )


class DeadLetterResolver:
    """Replays and discards dead letters on behalf of `actor`, a user's or a command's name."""

    def __init__(self, actor: str = "") -> None:
        self._actor = actor
        self._groups = {group.name: group for group in list_consumer_groups()}

    def get_state(self, letter: DeadLetterEvent) -> DeadLetterState:
        """Return the current state of `letter`."""
        if letter.resolution != Resolution.UNRESOLVED:
            return DeadLetterState(letter.resolution)
        if letter.inbox_id and self._get_inbox(letter).has_record(letter.inbox_id):
            return DeadLetterState.HANDLED
        if letter.entity is None:
            return DeadLetterState.OPEN
        if self._get_inbox(letter).has_newer_state(
            letter.entity, letter.sequence, letter.first_failed_at
        ):
            return DeadLetterState.SUPERSEDED
        # Version 0.2.0 wrote letters to the topic only, and its inbox records name no entity.
        if letter.is_imported or letter.first_failed_at < (compute_expiry_ms() or 0):
            return DeadLetterState.UNVERIFIED
        return DeadLetterState.OPEN

    def replay_letter(self, letter: DeadLetterEvent, *, force: bool = False) -> bool:
        """Run the handlers of an open letter, or with `force` of any unresolved one.

        Returns:
            Whether they ran. If not, `get_state()` gives the reason.

        Raises:
            ReplayError: The letter can't be replayed, or a handler failed.
        """
        letter.refresh_from_db(using=get_dead_letters().db, fields=["resolution"])
        state = self.get_state(letter)
        if state is DeadLetterState.HANDLED:
            self.resolve_letter(letter, Resolution.HANDLED)
        if state in RESOLVED_STATES or (state in FORCEABLE_STATES and not force):
            return False
        if not (group := self._groups.get(letter.group)):
            raise ReplayError(f"it belongs to the group {letter.group}")
        if "payload-omitted" in letter.details:
            raise ReplayError("the event was too large, so its dead letter has no payload")
        try:
            event = read_event(load_message(letter), group.registry.list_sources())
        except InvalidEvent as error:
            raise ReplayError(str(error)) from None
        if not (handlers := group.registry.find_handlers(event)):
            raise ReplayError("no handler matches it")
        if not force:
            recheck = self._build_recheck(letter)
            handlers += (Handler(recheck, (), None, None, batch=True, forwards=True),)
        entities = [] if letter.entity is None else [letter.entity]
        try:
            # With this time, the letter does not supersede its entity's later letters.
            new_count = self._get_inbox(letter).handle(
                [event], handlers, letter.first_failed_at, locked_entities=entities
            )
        except CommitCallbackError:
            new_count = 1
        except _SupersededError:
            return False
        except Exception as error:
            raise ReplayError(describe_error(error)) from error
        self.resolve_letter(letter, Resolution.HANDLED)
        return bool(new_count)

    def discard_letter(self, letter: DeadLetterEvent) -> bool:
        """Record that `letter` will never be replayed. Return False if it was resolved already."""
        if self.get_state(letter) in RESOLVED_STATES:
            return False
        return self.resolve_letter(letter, Resolution.DISCARDED)

    def resolve_letter(self, letter: DeadLetterEvent, resolution: Resolution) -> bool:
        """Store `resolution` and the actor. Return False if `letter` has a resolution already."""
        letters = get_dead_letters()
        updated_count = letters.filter(pk=letter.pk, resolution=Resolution.UNRESOLVED).update(
            resolution=resolution, resolved_by=self._actor, resolved_at=int(time() * 1000)
        )
        letter.refresh_from_db(using=letters.db, fields=["resolution"])
        return bool(updated_count)

    def _build_recheck(self, letter: DeadLetterEvent) -> Callable[[Any], None]:
        """Return a last handler, which sees a later event that the replay has waited for."""
        inbox = self._get_inbox(letter)
        # The replay's own inbox record has the letter's sequence.
        later_sequence = letter.sequence and letter.sequence + 1

        def require_latest_state(events: Any) -> None:
            if letter.entity is not None and inbox.has_newer_state(
                letter.entity, later_sequence, letter.first_failed_at
            ):
                raise _SupersededError

        return require_latest_state

    def _get_inbox(self, letter: DeadLetterEvent) -> Inbox:
        group = self._groups.get(letter.group)
        return Inbox(letter.group, group.using if group else None)


def _decode_text(value: bytes | None) -> str:
    """Return a header's value as bounded text that any database can store."""
    return escape_unprintable((value or b"")[:_MAX_TEXT_LENGTH].decode(errors="replace"))
