"""Which databases hold an outbox, and how its tables are named and encoded on each."""

import json
from functools import cache
from typing import NamedTuple

import msgspec
from django.core.signals import setting_changed
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.dispatch import receiver

from midaz_streaming import tenancy
from midaz_streaming.conf import conf
from midaz_streaming.contract.event import Event
from midaz_streaming.db import vendors
from midaz_streaming.models import DeliveryError, EventLogEntry, OutboxEvent
from midaz_streaming.models.base import escape_text
from midaz_streaming.orm.connections import is_in_memory_database


class OutboxTable(NamedTuple):
    """The quoted names of one database's outbox tables, and whether they store every character."""

    name: str
    event_log: str
    delivery_errors: str
    stores_unicode: bool

    def encode_envelope(self, event: Event) -> tuple[str, str]:
        """Return the headers and partition key of `event` in characters that the table stores."""
        if self.stores_unicode:
            return msgspec.json.encode(event.headers).decode(), event.partition_key
        return json.dumps(event.headers, separators=(",", ":")), escape_text(event.partition_key)


@cache
def get_outbox_table(alias: str) -> OutboxTable:
    """Return the outbox tables of the database `alias`."""
    connection = connections[alias]
    tables = [model._meta.db_table for model in (OutboxEvent, EventLogEntry, DeliveryError)]
    # A write under a tenant's search path must still reach the one outbox that is polled.
    schema = tenancy.get_public_schema(connection)
    if not schema and conf.tenant_context:
        schema = next(iter(vendors.list_table_schemas(connection, tables[0])), "")
    quote = connection.ops.quote_name
    prefix = f"{quote(schema)}." if schema else ""
    outbox, event_log, delivery_errors = (prefix + quote(table) for table in tables)
    stores_unicode = vendors.stores_unicode(connection, *tables)
    return OutboxTable(outbox, event_log, delivery_errors, stores_unicode)


def cache_router_decisions() -> None:
    """Query the routers at start-up, because their result may depend on the active tenant."""
    for alias in connections:
        _is_routed_to(alias)


@cache
def _is_routed_to(alias: str) -> bool:
    return tenancy.is_shared_model(connections[alias], OutboxEvent)


@receiver(setting_changed)
def _clear_router_caches(setting: str, **_: object) -> None:
    if setting == "DATABASE_ROUTERS":
        _is_routed_to.cache_clear()
        can_hold_outbox.cache_clear()


@cache
def can_hold_outbox(alias: str) -> bool:
    """Return whether the settings allow an outbox on `alias`, without querying it."""
    connection = connections[alias]
    return (
        connection.vendor in vendors.SUPPORTED_VENDORS
        and not is_in_memory_database(connection)
        and _is_routed_to(alias)
    )


def list_outbox_aliases() -> list[str]:
    """Return the aliases that can hold an outbox, except test mirrors."""
    return [
        alias
        for alias in connections
        if can_hold_outbox(alias) and not connections.settings[alias]["TEST"]["MIRROR"]
    ]


def is_migrated(connection: BaseDatabaseWrapper) -> bool:
    """Return whether the database has the tables that delivery needs."""
    with tenancy.use_public_schema(connection):
        return EventLogEntry._meta.db_table in connection.introspection.table_names()


def clear_table_caches() -> None:
    """Forget what is cached about each alias, which may then name another database."""
    get_outbox_table.cache_clear()
    can_hold_outbox.cache_clear()
