"""System checks. Start-up runs the same ones, for servers that ignore system checks.

Imports that only an enabled app needs are lazy, so that a disabled one starts quickly.
"""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any
lazy from difflib import get_close_matches

from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from midaz_streaming.conf import PREFIX, SETTINGS, WITHOUT_EFFECT, conf
from midaz_streaming.mapping.declarations import TRANSACTION
from midaz_streaming.models import OutboxEvent
lazy from midaz_streaming import tenancy
lazy from midaz_streaming.backends import get_backend_class, uses_outbox
lazy from midaz_streaming.backends.kafka import KafkaBackend
lazy from midaz_streaming.db.vendors import SUPPORTED_VENDORS
lazy from midaz_streaming.mapping import validation
lazy from midaz_streaming.mapping.registry import get_mappings
lazy from midaz_streaming.orm.compiled_query import forbid_connections
lazy from midaz_streaming.orm.patches import find_incompatibilities
lazy from midaz_streaming.outbox import table

# Only these can stop start-up while streaming is off, so that the switch always works.
_ALWAYS_PARSED = ("enabled", "cloudevents_source", "outbox")


class Check(Enum):
    """Each error's number and hint. docs/checks.md lists them."""

    INVALID_SETTING = (
        1,
        "Correct it in the Django settings or the environment, or leave it blank for the default.",
    )
    NO_BROKERS = (2, "Set STREAMING_BROKERS=host:9092, or STREAMING_ENABLED=false.")
    NO_SOURCE = (3, "Set STREAMING_CLOUDEVENTS_SOURCE to this application's name, such as ledger.")
    INVALID_BACKEND_SETTINGS = (
        4,
        "Correct the settings that the message names. docs/settings.md describes them.",
    )
    INVALID_MAPPING = (
        5,
        "Correct the mapping, in the settings or in the call of track(). See docs/mapping.md.",
    )
    OUTBOX_NOT_ROUTED = (
        6,
        "Let your router's allow_migrate() accept the app midaz_streaming on that database.",
    )
    OUTBOX_NOT_MIGRATED = (7, "Run: manage.py migrate --database {alias}")
    OUTBOX_NOT_SHARED = (8, "Add midaz_streaming to SHARED_APPS.")
    NO_TENANT_CONTEXT = (9, "docs/tenants.md shows how to write a tenant context.")
    INCOMPATIBLE_DJANGO = (
        10,
        "Use a version of Django that this version of midaz_streaming supports.",
    )
    UNSUPPORTED_MODEL = (11, "Change the model or the call of track() as the message says.")
    UNSUPPORTED_VENDOR = (
        12,
        "Use PostgreSQL, MySQL, MariaDB or SQLite. If the model is never written on that "
        "database, let your router's allow_migrate() return False for it there.",
    )
    UNDECLARED_DELETE_RULE = (13, "Declare the rule on the field, or remove it from the table.")

    def build_error(self, message: object, alias: str = "") -> Error:
        number, hint = self.value
        return Error(
            str(message), hint=hint.format(alias=alias), id=f"midaz_streaming.E{number:03}"
        )

    def collect_errors(self, function: Callable[[], object]) -> list[Error]:
        """Call `function`, and return its `ImproperlyConfigured` as this error."""
        try:
            function()
        except ImproperlyConfigured as error:
            return [self.build_error(error)]
        return []


def check_settings(**_: Any) -> list[CheckMessage]:
    """The system check that needs no database. It validates mappings even if streaming is off."""
    errors = find_startup_errors() or _check_mappings()
    return [*(errors or _warn_of_missing_amounts()), *_warn_of_unknown_settings()]


def check_databases(databases: Sequence[str] | None = None, **_: Any) -> list[CheckMessage]:
    """The system check that queries the databases, which `check --database` runs."""
    if not databases or _is_migrating() or find_startup_errors() or not conf.enabled:
        return []
    return [error for alias in databases for error in _check_database(connections[alias])]


def check_setting_values(attributes: Sequence[str] = ()) -> list[Error]:
    """Parse these settings, or all of them."""
    errors = []
    for attribute in attributes or [setting.attribute for setting in SETTINGS]:
        errors += Check.INVALID_SETTING.collect_errors(partial(getattr, conf, attribute))
    return errors


def find_startup_errors() -> list[Error]:
    """Return the errors that must stop start-up, without a query or a network request."""
    if errors := check_setting_values(["enabled"]):
        return errors
    if not conf.enabled:
        return check_setting_values(_ALWAYS_PARSED)
    if errors := check_setting_values() or Check.INVALID_SETTING.collect_errors(get_backend_class):
        return errors
    errors = [
        Check.INCOMPATIBLE_DJANGO.build_error(
            f"Django has changed something that midaz_streaming relies on: {description}."
        )
        for description in find_incompatibilities()
    ]
    errors += _check_backend_settings()
    errors += _check_mappings() or _check_vendors() or _check_compilation()
    return errors + (_check_outbox_schema() or _check_outbox_routing())


def _check_backend_settings() -> Iterator[Error]:
    backend_class = get_backend_class()
    if issubclass(backend_class, KafkaBackend) and not conf.brokers:
        yield Check.NO_BROKERS.build_error("Streaming is enabled, but STREAMING_BROKERS is empty.")
    if not conf.cloudevents_source:
        yield Check.NO_SOURCE.build_error(
            "Streaming is enabled, but STREAMING_CLOUDEVENTS_SOURCE is empty."
        )
    yield from map(Check.INVALID_BACKEND_SETTINGS.build_error, backend_class.check())


def _check_mappings() -> list[Error]:
    try:
        get_mappings()
    except validation.UnsupportedModelError as error:
        return [Check.UNSUPPORTED_MODEL.build_error(error)]
    except ImproperlyConfigured as error:
        return [Check.INVALID_MAPPING.build_error(error)]
    return []


def _check_vendors() -> list[Error]:
    labels_by_alias = _find_tracked_databases()
    with suppress(Exception):  # A router may need a request to answer.
        labels_by_alias.setdefault(router.db_for_write(OutboxEvent), "The outbox of publish()")
    return [
        Check.UNSUPPORTED_VENDOR.build_error(
            f"{label} is on the database {alias!r}, whose vendor {connections[alias].vendor!r} "
            "is not supported."
        )
        for alias, label in sorted(labels_by_alias.items())
        if _is_configured(alias) and connections[alias].vendor not in SUPPORTED_VENDORS
    ]


def _check_compilation() -> list[Error]:
    targets = [
        (mapping, alias) for mapping in get_mappings() for alias in _list_databases(mapping.model)
    ]
    errors = []
    with forbid_connections():
        for mapping, alias in targets:
            compile_mapping = partial(validation.compile_mapping, mapping, alias)
            errors += Check.INVALID_MAPPING.collect_errors(compile_mapping)
    return errors


def _check_outbox_schema() -> list[Error]:
    tenant_connections = list(filter(tenancy.get_current_schema, connections.all()))
    if not uses_outbox() or not tenant_connections:
        return []
    if any(tenancy.is_shared_model(connection, OutboxEvent) for connection in tenant_connections):
        return []
    message = "With a schema per tenant, the outbox must be in the public schema."
    return [Check.OUTBOX_NOT_SHARED.build_error(message)]


def _check_outbox_routing() -> list[Error]:
    if not uses_outbox() or _check_mappings():
        return []
    return [
        Check.OUTBOX_NOT_ROUTED.build_error(
            f"{label} is on {alias!r}, but a router keeps the outbox table off that database."
        )
        for alias, label in sorted(_find_tracked_databases().items())
        if not tenancy.is_shared_model(connections[alias], OutboxEvent)
    ]


def _check_database(connection: BaseDatabaseWrapper) -> Iterator[Error]:
    alias = connection.alias
    has_outbox = uses_outbox() and alias in table.list_outbox_aliases()
    if has_outbox and not table.is_migrated(connection):
        yield Check.OUTBOX_NOT_MIGRATED.build_error(
            f"The outbox on {alias!r} is not migrated, so writes that publish would fail.", alias
        )
    models = [model for mapping in get_mappings() for model in mapping.tables]
    if message := tenancy.describe_missing_context(connection, models):
        yield Check.NO_TENANT_CONTEXT.build_error(message)
    mappings = [mapping for mapping in get_mappings() if alias in _list_databases(mapping.model)]
    for mapping in mappings:
        compile_mapping = partial(validation.compile_mapping, mapping, alias)
        yield from Check.INVALID_MAPPING.collect_errors(compile_mapping)
    for message in validation.find_undeclared_delete_rules(connection, mappings):
        yield Check.UNDECLARED_DELETE_RULE.build_error(message)


def _find_tracked_databases() -> dict[str, str]:
    """Return the alias of each database that has a tracked model, with one such model's label."""
    labels_by_alias: dict[str, str] = {}
    for mapping in sorted(get_mappings(), key=lambda mapping: mapping.model._meta.label):
        for alias in _list_databases(mapping.model):
            labels_by_alias.setdefault(alias, mapping.model._meta.label)
    return labels_by_alias


def _list_databases(model: type[Model]) -> list[str]:
    """List the aliases on which the routers allow `model` to be migrated or written."""
    aliases = {alias for alias in connections if router.allow_migrate_model(alias, model)}
    with suppress(Exception):  # A router may need a request or an instance to answer.
        aliases.add(router.db_for_write(model))
    return sorted(filter(_is_configured, aliases))


def _is_configured(alias: str) -> bool:
    """A project whose routers name every database may leave `default` empty."""
    return bool(connections[alias].settings_dict["ENGINE"] != "django.db.backends.dummy")


def _is_migrating() -> bool:
    """`migrate` runs the database checks before it creates the tables that they require."""
    callers = (type(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None))
    return any(".commands.migrate" in caller.__module__ for caller in callers)


def _warn_of_unknown_settings() -> Iterator[Warning]:
    known = [name.removeprefix(PREFIX) for setting in SETTINGS for name in setting.names]
    known += WITHOUT_EFFECT
    variables = {name.removesuffix("_FILE") for name in os.environ}
    for name in sorted({*dir(settings), *variables} - {PREFIX + suffix for suffix in known}):
        if name.upper().startswith(PREFIX):
            suffix = name.upper().removeprefix(PREFIX)
            matches = get_close_matches(suffix, known, n=1)
            matches += [candidate for candidate in known if suffix in candidate]
            yield Warning(
                f"{name} is not a setting of midaz_streaming, and is ignored.",
                hint=f"Did you mean {PREFIX}{matches[0]}?" if matches else None,
                id="midaz_streaming.W001",
            )


def _warn_of_missing_amounts() -> Iterator[Warning]:
    if not conf.enabled:
        return
    for mapping in get_mappings():
        tracked = mapping.tracked
        has_entry = tracked.operation_fields.keys() & {"amount", "amount.value"}
        if tracked.resource != TRANSACTION or has_entry:
            continue
        for operations in mapping.collections.values():
            if "amount.value" not in operations.columns:
                yield Warning(
                    f"{operations.queryset.model._meta.label} has no amount field, so each "
                    "operation's amount is published as null.",
                    hint=f"Set {tracked.describe_option('operation_fields')}['amount'] to the "
                    "field that holds it, or to None if there is none.",
                    id="midaz_streaming.W002",
                )
