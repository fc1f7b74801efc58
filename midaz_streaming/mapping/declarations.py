"""`track()`: declares which models publish events. The registry resolves them at start-up."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Model, Q
from django.dispatch import Signal

from midaz_streaming.conf import conf
lazy from midaz_streaming.contract import catalog, midaz

type PayloadHook = Callable[[dict[str, Any]], Any]

TRANSACTION = "transaction"
DEFAULT_SCHEMA_VERSION = "1.0.0"
CREATED, UPDATED, DELETED = STANDARD_EVENT_NAMES = ("created", "updated", "deleted")
_SETTING_NAMES = {
    "fields": "STREAMING_TRANSACTION_FIELDS",
    "operation_fields": "STREAMING_OPERATION_FIELDS",
    "operation_filter": "STREAMING_OPERATION_FILTER",
    "statuses": "STREAMING_STATUS_VALUES",
}

declarations: list[TrackedModel] = []
#: Sent for a declaration that is made after start-up, as in a test.
declared_late = Signal()


@dataclass(frozen=True, eq=False, kw_only=True)
class TrackedModel:
    """The arguments of one `track()` call, or the settings of `STREAMING_TRANSACTION_MODEL`."""

    model: type[Model]
    resource: str
    fields: Mapping[str, object]
    deleted: Q | None = None
    facts: Mapping[str, Q | None] = field(default_factory=dict)
    schema_version: str = DEFAULT_SCHEMA_VERSION
    deleted_fields: tuple[str, ...] = ()
    payload_hook: PayloadHook | None = None
    operation_fields: Mapping[str, object] = field(default_factory=dict)
    operation_filter: Q | EllipsisType | None = ...
    statuses: Mapping[object, str] = field(default_factory=dict)
    from_settings: bool = False

    @property
    def is_midaz_resource(self) -> bool:
        return bool(midaz.list_event_names(self.resource))

    @property
    def event_names(self) -> list[str]:
        """List the events. A resource of Midaz's has only the standard ones that Midaz has."""
        midaz_names = midaz.list_event_names(self.resource)
        if self.resource == TRANSACTION:
            return midaz_names
        names = [name for name in STANDARD_EVENT_NAMES if not midaz_names or name in midaz_names]
        disabled = {name for name, condition in self.facts.items() if condition is None}
        return [name for name in dict.fromkeys([*names, *self.facts]) if name not in disabled]

    def build_event_types(self) -> list[catalog.EventType]:
        return [
            catalog.EventType(self.resource, name, schema_version=self.schema_version)
            for name in self.event_names
        ]

    def describe_option(self, name: str) -> str:
        """Return an option's name as the project wrote it, for an error message."""
        if self.from_settings:
            return _SETTING_NAMES[name]
        return f"track({self.model.__name__}, {self.resource!r})'s {name}"


def track(
    model: type[Model] | str,
    resource: str,
    *,
    fields: Mapping[str, object] | None = None,
    deleted: Q | None = None,
    facts: Mapping[str, Q | None] | None = None,
    schema_version: str = DEFAULT_SCHEMA_VERSION,
    deleted_fields: Iterable[str] = (),
    payload_hook: PayloadHook | None = None,
    operation_fields: Mapping[str, object] | None = None,
    operation_filter: Q | EllipsisType | None = ...,
    statuses: Mapping[object, str] | None = None,
) -> None:
    """Publish a model's committed changes as the events of a resource, such as `holder.created`.

    Args:
        model: The model class, or its label, such as `"billing.Invoice"`.
        resource: The first half of each event key. The resource `transaction` has the four
            lifecycle events, and any other has `created`, `updated` and `deleted`.
        fields: The payload's keys, each with the lookup or ORM expression that fills it.
        deleted: The condition under which a row counts as soft-deleted.
        facts: More events by name, each published when a row starts to meet its condition.
            `None` disables `created`, `updated` or `deleted`.
        schema_version: The semantic version of the payload. To publish two majors side by side,
            call `track()` once for each.
        deleted_fields: The keys that the `deleted` event has beside the id.
        payload_hook: A function that takes each payload as a dict, and changes it or returns
            another.
        operation_fields: Only for a transaction: like `fields`, for each operation.
        operation_filter: Only for a transaction: the condition that a listed operation meets, or
            `None` to list all of them, even those that the default manager hides.
        statuses: Only for a transaction: Midaz's status for each stored value.

    Raises:
        ImproperlyConfigured: If the arguments contradict each other. Start-up checks the rest.
    """
    if isinstance(deleted_fields, str):
        deleted_fields = [deleted_fields]
    tracked = TrackedModel(
        model=resolve_concrete_model(model, "track()"),
        resource=resource.strip(),
        fields=fields or {},
        deleted=deleted,
        facts={name.strip(): condition for name, condition in (facts or {}).items()},
        schema_version=schema_version,
        deleted_fields=tuple(str(path).strip() for path in deleted_fields),
        payload_hook=payload_hook,
        operation_fields=operation_fields or {},
        operation_filter=operation_filter,
        statuses=statuses or {},
    )
    _validate_arguments(tracked)
    for event_type in tracked.build_event_types():
        catalog.register_default(event_type)
    declarations.append(tracked)
    notify_declared()


def notify_declared() -> None:
    if apps.ready:
        declared_late.send(TrackedModel)


def _validate_arguments(tracked: TrackedModel) -> None:
    call = f"track({tracked.model.__name__}, {tracked.resource!r})"
    for condition in (tracked.deleted, *tracked.facts.values()):
        if condition is not None and not isinstance(condition, Q):
            raise ImproperlyConfigured(
                f"{call} takes Q objects as conditions, or None to disable an event."
            )
    if tracked.payload_hook is not None and not callable(tracked.payload_hook):
        raise ImproperlyConfigured(
            f"{call} takes a function as payload_hook, not {tracked.payload_hook!r}."
        )
    if tracked.deleted_fields and tracked.is_midaz_resource:
        raise ImproperlyConfigured(
            f"{call} takes no deleted_fields, because {tracked.resource!r} is one of Midaz's "
            "resources and keeps Midaz's payloads. For other keys, pick another resource name."
        )
    if tracked.resource == TRANSACTION:
        _validate_transaction_arguments(tracked, call)
    else:
        _validate_entity_arguments(tracked, call)


def _validate_transaction_arguments(tracked: TrackedModel, call: str) -> None:
    if tracked.deleted is not None or tracked.facts:
        raise ImproperlyConfigured(
            f"{call} takes no deleted= or facts=, since a transaction has only the lifecycle's "
            "events. For other events, track the model a second time under another resource."
        )
    if tracked.schema_version != DEFAULT_SCHEMA_VERSION:
        raise ImproperlyConfigured(
            f"{call} takes no schema_version, since a transaction has Midaz's version 1.0.0."
        )
    if not isinstance(tracked.operation_filter, Q | EllipsisType | None):
        raise ImproperlyConfigured(f"{call} takes a Q object or None as operation_filter.")


def _validate_entity_arguments(tracked: TrackedModel, call: str) -> None:
    if tracked.operation_fields or tracked.statuses or tracked.operation_filter is not ...:
        raise ImproperlyConfigured(
            f"{call} is given options that only the resource 'transaction' has."
        )
    for name, condition in tracked.facts.items():
        if (condition is None) != (name in STANDARD_EVENT_NAMES):
            raise ImproperlyConfigured(
                f"{call} can't take facts[{name!r}]: created, updated and deleted can only be "
                "None, which disables them, and any other event needs a condition."
            )
        similar_key = midaz.find_similar_event_key(f"{tracked.resource}.{name}")
        if condition is not None and similar_key:
            raise ImproperlyConfigured(
                f"{call} has the event {name!r}. Did you mean Midaz's {similar_key!r}?"
            )
    if not tracked.event_names:
        raise ImproperlyConfigured(f"{call} has no events. Name one in facts.")


def list_tracked_models() -> list[TrackedModel]:
    """List the declarations, with the one of `STREAMING_TRANSACTION_MODEL` first."""
    if not conf.transaction_model:
        return list(declarations)
    from_settings = TrackedModel(
        model=resolve_concrete_model(conf.transaction_model, "STREAMING_TRANSACTION_MODEL"),
        resource=TRANSACTION,
        fields=conf.transaction_fields,
        operation_fields=conf.operation_fields,
        operation_filter=conf.operation_filter if conf.is_set("operation_filter") else ...,
        statuses=conf.status_values,
        from_settings=True,
    )
    return [from_settings, *declarations]


def resolve_concrete_model(model_or_label: type[Model] | str, option: str) -> type[Model]:
    try:
        if isinstance(model_or_label, str):
            model = apps.get_model(model_or_label.strip())
        else:
            model = model_or_label
        return model._meta.concrete_model or model
    except AttributeError, LookupError, ValueError:
        raise ImproperlyConfigured(
            f"{option} must name an installed model as app_label.ModelName, not {model_or_label!r}."
        ) from None
