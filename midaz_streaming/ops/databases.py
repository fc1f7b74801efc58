"""Finds the databases that have a writable outbox, ignoring replicas and unreachable aliases."""

from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connections, router
from django.db.models import Model

from midaz_streaming.db.vendors import is_replica
from midaz_streaming.mapping.registry import get_mappings
from midaz_streaming.models import OutboxEvent
from midaz_streaming.ops.threads import run_in_thread
from midaz_streaming.outbox import table

_PROBE_TIMEOUT_SECONDS = 2
# The latest probe of each alias. While one hangs, no second one is started.
_probes: dict[str, Future[bool]] = {}


def list_write_databases() -> list[str]:
    """Return the aliases that the routers choose for events. Each must have an outbox."""
    models: list[type[Model]] = []
    with suppress(ImproperlyConfigured):
        models = [mapping.model for mapping in get_mappings()]
    aliases = set()
    for model in models or [OutboxEvent]:
        with suppress(Exception):  # A router may need a request or an instance.
            aliases.add(router.db_for_write(model))
    return [alias for alias in table.list_outbox_aliases() if alias in aliases]


def list_outbox_databases() -> list[str]:
    """Return the write databases, and every other database with a writable outbox.

    Raises:
        django.db.Error: A write database is unreachable, or has no outbox table.
    """
    write_aliases = list_write_databases()
    for alias in write_aliases:
        if not table.is_migrated(connections[alias]):
            raise OperationalError(f"{alias!r} has no outbox table yet. Run manage.py migrate")
    return write_aliases + list_other_databases()


def list_other_databases() -> list[str]:
    """Return the aliases beyond `list_write_databases()` that have a writable outbox."""
    return [alias for alias, has_outbox in probe_other_databases().items() if has_outbox]


def probe_other_databases() -> dict[str, bool | None]:
    """Return whether each other database has a writable outbox, or None if it did not answer."""
    addresses = [_get_address(alias) for alias in list_write_databases()]
    probes = {}
    for alias in table.list_outbox_aliases():
        if (address := _get_address(alias)) in addresses:
            continue
        addresses.append(address)
        if alias not in _probes or _probes[alias].done():
            _probes[alias] = run_in_thread(partial(_has_writable_outbox, alias))
        probes[alias] = _probes[alias]
    wait(probes.values(), _PROBE_TIMEOUT_SECONDS)
    return {
        alias: probe.result() if probe.done() and not probe.exception() else None
        for alias, probe in probes.items()
    }


def _get_address(alias: str) -> list[object]:
    return [connections.settings[alias][name] for name in ("HOST", "PORT", "NAME", "OPTIONS")]


def _has_writable_outbox(alias: str) -> bool:
    connection = connections[alias]
    return table.is_migrated(connection) and not is_replica(connection)
