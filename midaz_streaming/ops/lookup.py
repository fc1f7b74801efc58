"""Finds events in the outbox and in the event log, and builds a subject's timeline from both."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from itertools import product
from typing import Any, NamedTuple, Self

from django.db.models import Q, QuerySet

from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.contract.catalog import catalog
from midaz_streaming.contract.lifecycle import STATUS_AFTER
from midaz_streaming.contract.ordering import TRANSACTION_RESOURCE, get_resource, hash_ordering_key
from midaz_streaming.db.sql import build_id_list
from midaz_streaming.mapping.declarations import list_tracked_models
from midaz_streaming.models import EntryKind, EventLogCheckpoint, EventLogEntry, OutboxEvent
from midaz_streaming.outbox import event_log, table
from midaz_streaming.outbox.record import OutboxStatus
from midaz_streaming.outbox.repository import (
    filter_by_status,
    filter_same_ordering_key,
    is_draft,
    is_parked,
)

# A timeline has at most this many events from the log, and as many from the outbox.
MAX_TIMELINE_EVENTS = 200
_MAX_SEARCH_MATCHES = 1000


class EventState(StrEnum):
    """What has become of an event. The values appear in the output of `streaming_status`."""

    DRAFT = "draft"
    WAITING = "waiting"
    PARKED = "parked"
    DELIVERED = "delivered"
    DISCARDED = "discarded"
    SUPPRESSED = "suppressed"
    CREATED_CANCELED = "created_canceled"


_STATE_BY_KIND = frozendict[int, EventState](
    {
        EntryKind.DELIVERED: EventState.DELIVERED,
        EntryKind.IMPORTED: EventState.DELIVERED,
        EntryKind.DISCARDED: EventState.DISCARDED,
        EntryKind.SUPPRESSED: EventState.SUPPRESSED,
        EntryKind.CANCELED: EventState.CREATED_CANCELED,
    }
)


class TimelineEvent(NamedTuple):
    """One event of a timeline. `time` is when it was logged or, if it is unsent, stored."""

    state: EventState
    time: datetime
    event_id: str
    event_key: str
    subject: str
    tenant: str
    partition: int | None = None
    offset: int | None = None
    discarded_by: str = ""
    park_reason: str = ""

    @classmethod
    def from_entry(cls, entry: EventLogEntry) -> Self:
        return cls(
            _STATE_BY_KIND[entry.kind],
            datetime.fromtimestamp(entry.logged_at / 1000, UTC),
            str(entry.event_id),
            entry.event_key,
            entry.subject,
            entry.tenant,
            entry.partition,
            entry.offset,
            entry.actor,
            entry.reason,
        )

    @classmethod
    def from_row(cls, row: OutboxEvent) -> Self:
        state = EventState.WAITING
        if is_parked(row):
            state = EventState.PARKED
        elif is_draft(row):
            state = EventState.DRAFT
        return cls(
            state,
            datetime.fromtimestamp(row.created / 1000, UTC),
            row.event_id,
            row.event_key,
            row.envelope.subject,
            row.envelope.tenant_id,
            park_reason=row.reason,
        )

    def serialize(self) -> dict[str, Any]:
        """Return the event as a JSON object."""
        return self._asdict() | {"time": self.time.isoformat(timespec="milliseconds")}


class Timeline(NamedTuple):
    """The events of a subject, oldest first: those in the event log, then the unsent ones."""

    entries: list[EventLogEntry]
    unsent_rows: list[OutboxEvent]

    @property
    def is_truncated(self) -> bool:
        return MAX_TIMELINE_EVENTS in (len(self.entries), len(self.unsent_rows))

    def list_events(self) -> list[TimelineEvent]:
        """Return the entries and the unsent rows in one form."""
        return [
            *map(TimelineEvent.from_entry, self.entries),
            *map(TimelineEvent.from_row, self.unsent_rows),
        ]


class StoredKey(NamedTuple):
    """An ordering key as the outbox stores it."""

    resource: str
    hash: int


class SearchResult(NamedTuple):
    """The outbox rows that a term matches, and the timeline of the subject that it names."""

    rows: QuerySet[OutboxEvent]
    timeline: Timeline


@dataclass(frozen=True)
class EventLookup:
    """This service's events in the database `using`.

    Args:
        using: The database alias.
        schema: Limits every result to the events written in this tenant's schema.
        resource: Limits timelines to this resource.
        tenant: Limits timelines to this tenant's rows, where two tenants can use the same id.
    """

    using: str
    schema: str = ""
    resource: str = ""
    tenant: str = ""

    def get_rows(self) -> QuerySet[OutboxEvent]:
        """Return the outbox rows, without their bodies."""
        rows = OutboxEvent.objects.using(self.using).defer("body")
        rows = rows.filter(topic=headers.get_topic_name(conf.source))
        return rows.filter(schema_name=self.schema) if self.schema else rows

    def get_entries(self) -> QuerySet[EventLogEntry]:
        """Return the event log's entries."""
        entries = event_log.EventLog(self.using, conf.source).entries
        return entries.filter(schema_name=self.schema) if self.schema else entries

    def has_full_history(self) -> bool:
        """Whether every event has gone through the event log, so that absence proves something."""
        predates_log = EventLogCheckpoint.objects.using(self.using).filter(topic="").exists()
        return conf.outbox and not predates_log

    def build_timeline(self, term: str, known_keys: Collection[StoredKey] = ()) -> Timeline:
        """Return the events whose ordering key is that of `term`, or one of `known_keys`.

        `term` is a subject, a row id or the id of a logged event. Each query uses an index.
        """
        entries = self.get_entries().filter(self._match_entries(term, known_keys))
        latest_entries = list(entries.order_by("-sequence", "-logged_at")[:MAX_TIMELINE_EVENTS])
        keys = {*known_keys, *self._compute_term_keys(term)}
        for entry in latest_entries:
            resource = get_resource(entry.event_key)
            keys |= _compute_keys([resource], [entry.subject], entry.schema_name, entry.tenant)
        rows = self.get_rows().filter(ordering_key__in=build_id_list({key.hash for key in keys}))
        unsent_rows = [
            row for row in rows.order_by("id")[:MAX_TIMELINE_EVENTS] if _get_key(row) in keys
        ]
        return Timeline(latest_entries[::-1], unsent_rows)

    def search_events(self, term: str) -> SearchResult:
        """Find an event by its id, a tenant's events, or all events in a subject's ordering key.

        The outbox has no index on event ids and headers, so any term other than a known subject
        costs one scan of it.
        """
        rows, variants = self.get_rows(), _list_variants(term)
        timeline = self.build_timeline(term)
        condition = Q()
        if not _is_unique_subject(term, timeline):
            condition |= self._match_header(headers.SUBJECT, variants)
            condition |= self._match_header(headers.TENANT, variants)
            if term.isascii():
                condition |= Q(event_id=term.lower())
            matches = list(rows.filter(condition)[:_MAX_SEARCH_MATCHES])
            if len(matches) < _MAX_SEARCH_MATCHES:  # Spare the page's queries another scan.
                condition = Q(id__in=[row.id for row in matches])
            named_rows = [row for row in matches if variants & {row.envelope.subject, row.event_id}]
            if named_rows:
                timeline = self.build_timeline(term, set(map(_get_key, named_rows)))
            if any(row.event_id in variants for row in named_rows):
                return SearchResult(rows.filter(condition), timeline)
        condition |= Q(id__in=[row.id for row in timeline.unsent_rows])
        if timeline.is_truncated:
            condition |= Q(ordering_key__in={row.ordering_key for row in timeline.unsent_rows})
        return SearchResult(rows.filter(condition), timeline)

    def search_discards(self, term: str) -> QuerySet[EventLogEntry]:
        """Return the discards that `term` matches, or all if it is empty, newest first."""
        discards = event_log.filter_discards(self.get_entries())
        if not term:
            return discards
        condition = self._match_entries(term)
        if term.isascii() or table.get_outbox_table(self.using).stores_unicode:
            condition |= Q(event_key__iexact=term) | Q(tenant__iexact=term)
        return discards.filter(condition)

    def _match_entries(self, term: str, known_keys: Collection[StoredKey] = ()) -> Q:
        """Return the condition for the entries of `term`, and those in their ordering keys."""
        condition = Q(row_hash__in=[event_log.hash_row_id(text) for text in _list_variants(term)])
        condition |= Q(event_id=event_log.to_entry_id(term))
        if self.resource:
            condition &= Q(event_key__startswith=f"{self.resource}.")
        if self.tenant:
            condition &= Q(tenant=self.tenant)
        entry_keys = {
            event_log.compute_entry_key(conf.source, *key)
            for key in (*known_keys, *self._compute_term_keys(term))
        }
        matches = self.get_entries().filter(condition).values_list("ordering_key", "event_key")
        for entry_key, event_key in matches[:_MAX_SEARCH_MATCHES]:
            # Imported entries whose ordering key is unknown all have the key of hash 0.
            if entry_key != event_log.compute_entry_key(conf.source, get_resource(event_key), 0):
                entry_keys.add(entry_key)
        return condition | Q(ordering_key__in=entry_keys)

    def _compute_term_keys(self, term: str) -> set[StoredKey]:
        resources = {TRANSACTION_RESOURCE, *map(get_resource, catalog)}
        if self.resource:
            resources = {self.resource}
        return _compute_keys(resources, _list_variants(term), self.schema, self.tenant)

    def _match_header(self, name: str, values: Iterable[str]) -> Q:
        ensure_ascii = not table.get_outbox_table(self.using).stores_unicode
        condition = Q()
        for value in values:
            encoded_value = json.dumps(value, ensure_ascii=ensure_ascii)
            condition |= Q(headers__contains=f'"{name}":{encoded_value}')
        return condition


def find_blocker(row: OutboxEvent) -> OutboxEvent | None:
    """Return the first parked event that precedes `row` in its ordering key."""
    earlier_rows = _filter_related_rows(row).filter(id__lt=row.id)
    return filter_by_status(earlier_rows, OutboxStatus.PARKED).order_by("id").first()


def filter_later_rows(row: OutboxEvent) -> QuerySet[OutboxEvent]:
    """Return the events that follow `row` in its ordering key."""
    return _filter_related_rows(row).filter(id__gt=row.id)


def is_awaiting_hook(row: OutboxEvent) -> bool:
    """Whether a payload hook, which may redact private data, has yet to run on `row`'s body."""
    if not row.row_key:
        return False
    if conf.payload_hook and row.event_key in STATUS_AFTER:
        return True
    resource = row.resource
    return any(
        tracked.resource == resource and tracked.payload_hook for tracked in list_tracked_models()
    )


def _filter_related_rows(row: OutboxEvent) -> QuerySet[OutboxEvent]:
    rows = OutboxEvent.objects.using(row._state.db).defer("body").filter(topic=row.topic)
    return filter_same_ordering_key(rows, row)


def _is_unique_subject(term: str, timeline: Timeline) -> bool:
    """Whether `term` is the UUID of a subject in `timeline`, and so no event's id or tenant."""
    uuid_text, events = str(event_log.to_entry_id(term)), timeline.list_events()
    return (
        uuid_text == term.lower()
        and any(event.subject == uuid_text for event in events)
        and all(event.tenant != uuid_text for event in events)
    )


def _get_key(row: OutboxEvent) -> StoredKey:
    return StoredKey(row.resource, row.ordering_key)


def _list_variants(term: str) -> set[str]:
    """Return `term` and its lower case, in which UUIDs are stored."""
    return {term, term.lower()}


def _compute_keys(
    resources: Iterable[str], subjects: Iterable[str], schema: str, tenant: str
) -> set[StoredKey]:
    """Return each key that these subjects can have, with and without their schema and tenant."""
    return {
        StoredKey(resource, hash_ordering_key(resource, subject, schema=schema, tenant=tenant))
        for resource, subject, schema, tenant in product(
            resources, subjects, {"", schema}, {"", tenant}
        )
    }
