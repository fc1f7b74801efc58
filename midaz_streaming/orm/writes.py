"""Wraps the ORM's write methods, and routes the writes of some tables to a listener."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from itertools import batched
from typing import Any, Protocol

from django.apps import apps
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.creation import BaseDatabaseCreation
from django.db.models import Model, QuerySet
from django.db.models.deletion import Collector
from django.db.models.sql import DeleteQuery, UpdateQuery
from django.db.models.sql.constants import GET_ITERATOR_CHUNK_SIZE

from midaz_streaming.orm.connections import list_initialized_connections
from midaz_streaming.orm.deletes import Delete, DeleteByFilter, DeleteByKeys, DeletionPlan
from midaz_streaming.orm.inserts import Insert
from midaz_streaming.orm.patches import wrap_method
from midaz_streaming.orm.saves import Save
from midaz_streaming.orm.transactions import (
    install_transaction_patches,
    is_in_transaction,
    simulate_pending_commits,
)
from midaz_streaming.orm.updates import Update


class WriteListener(Protocol):
    """Executes each write, and returns what Django expects of it."""

    def handle_save(self, save: Save) -> bool: ...

    def handle_update(self, update: Update) -> int: ...

    def handle_insert(self, insert: Insert) -> list[Any]: ...

    def handle_delete(self, delete: Delete) -> int: ...

    def prepare_cascade(self, plan: DeletionPlan) -> None:
        """Is called after the `pre_delete` receivers, and before the plan's first statement."""


_listener: WriteListener
# Their subclasses count too. The historical models of migrations are not subclasses.
_models: tuple[type[Model], ...] = ()
_deletion_plan: ContextVar[DeletionPlan | None] = ContextVar("midaz_streaming.plan", default=None)
# During an ORM call that may open an atomic block: the aliases that were already in a transaction.
_outer_transactions: ContextVar[set[str] | None] = ContextVar("midaz_streaming.call", default=None)


def register_listener(listener: WriteListener, models: Collection[type[Model]]) -> None:
    """Route the writes of `models` and of their subclasses to `listener`."""
    global _listener, _models
    _listener, _models = listener, tuple(models)
    _install_write_patches()
    for model in {*models, *apps.get_models()}:
        if issubclass(model, _models):
            _install_model_patches(model)


def unregister_listener() -> None:
    """Let every write pass. The patches stay, since other packages may have wrapped them."""
    global _models
    _models = ()


def is_autocommit_write(connection: BaseDatabaseWrapper) -> bool:
    """Return whether the project opened no transaction, even if the ORM call itself did."""
    outer_transactions = _outer_transactions.get()
    if outer_transactions is not None:
        return connection.alias not in outer_transactions
    return not is_in_transaction(connection)


def get_write_connection(queryset: Any) -> BaseDatabaseWrapper:
    """Return the connection that a write through `queryset` uses."""
    queryset._for_write = True
    return connections[queryset.db]


@cache
def run_before_test_database_drop(callback: Callable[[], None]) -> None:
    """Call `callback` before the test runner destroys a database."""

    def destroy_database(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        callback()
        original(*args, **kwargs)

    wrap_method(BaseDatabaseCreation, "destroy_test_db", destroy_database)


@cache
def _install_write_patches() -> None:
    install_transaction_patches()
    wrap_method(Model, "_save_table", _route_save)
    wrap_method(QuerySet, "update", _route_update)
    wrap_method(UpdateQuery, "update_batch", _route_update_batch)
    wrap_method(QuerySet, "_insert", _route_insert)
    wrap_method(Collector, "delete", _route_cascade)
    wrap_method(DeleteQuery, "delete_batch", _route_delete_by_keys)
    wrap_method(QuerySet, "_raw_delete", _route_delete_by_filter)
    for name in ("get_or_create", "update_or_create", "bulk_create", "bulk_update"):
        wrap_method(QuerySet, name, _mark_outer_transactions)


@cache
def _install_model_patches(model: type[Model]) -> None:
    if model.save is not Model.save:  # Many overrides open an atomic block.
        wrap_method(model, "save", _mark_outer_transactions)
    if model._meta.parents and not model._meta.proxy:
        wrap_method(model, "save_base", _mark_outer_transactions)


def _mark_outer_transactions(
    original: Callable[..., Any], target: Any, /, *args: Any, **kwargs: Any
) -> Any:
    model = target.model if isinstance(target, QuerySet) else type(target)
    if not issubclass(model, _models) or _outer_transactions.get() is not None:
        return original(target, *args, **kwargs)
    connections_in_transaction = filter(_has_transaction, list_initialized_connections())
    token = _outer_transactions.set({connection.alias for connection in connections_in_transaction})
    try:
        result = original(target, *args, **kwargs)
    finally:
        _outer_transactions.reset(token)
    simulate_pending_commits()
    return result


def _has_transaction(connection: Any) -> bool:
    if connection.connection is None:  # Do not connect only to ask.
        return not connection.settings_dict["AUTOCOMMIT"]
    return is_in_transaction(connection)


def _route_save(
    original: Callable[..., bool],
    instance: Model,
    raw: bool = False,
    cls: Any = None,
    force_insert: object = False,
    force_update: bool = False,
    using: Any = None,
    update_fields: Iterable[str] | None = None,
) -> bool:
    if not issubclass(cls, _models):
        return original(instance, raw, cls, force_insert, force_update, using, update_fields)
    save = Save(
        connections[using],
        instance,
        cls,
        raw,
        bool(force_insert),
        force_update,
        update_fields,
        original,
        vars(instance).copy(),
    )
    return _listener.handle_save(save)


def _route_update(original: Callable[..., int], queryset: Any, /, **values: Any) -> int:
    if not issubclass(queryset.model, _models):
        return original(queryset, **values)
    query = queryset.query
    if query.is_sliced or query.combinator or query.distinct_fields:  # Django refuses these.
        return original(queryset, **values)
    update = Update(get_write_connection(queryset), queryset, values, original)
    row_count = _listener.handle_update(update)
    queryset._result_cache = None
    return row_count


def _route_update_batch(
    original: Callable[..., None], query: Any, pk_list: list[Any], values: Any, using: str
) -> None:
    if not issubclass(query.model, _models):
        return original(query, pk_list, values, using)
    # These are the statements that Django would execute.
    for keys in batched(pk_list, GET_ITERATOR_CHUNK_SIZE, strict=False):
        QuerySet(query.model, using=using).filter(pk__in=keys).update(**values)


def _route_insert(
    original: Callable[..., Any], queryset: Any, objs: list[Model], *args: Any, **options: Any
) -> Any:
    # Only `bulk_create()` passes `on_conflict`. The insert of a `save()` is already routed.
    if args or "on_conflict" not in options or not issubclass(queryset.model, _models):
        return original(queryset, objs, *args, **options)
    connection = connections[options.get("using") or get_write_connection(queryset).alias]
    insert = Insert(connection, queryset.model, objs, options, partial(original, queryset))
    return _listener.handle_insert(insert)


def _route_cascade(original: Callable[[Any], Any], collector: Any) -> Any:
    plan = None
    has_several_steps = len(collector.data) > 1 or collector.fast_deletes or collector.field_updates
    if has_several_steps and any(issubclass(model, _models) for model in collector.data):
        plan = DeletionPlan(connections[collector.using], collector)
        iter_instances = collector.instances_with_model

        def iter_instances_and_prepare() -> Iterator[Any]:
            """Django sends `pre_delete` for each of these, and those receivers may write."""
            yield from iter_instances()
            _listener.prepare_cascade(plan)

        collector.instances_with_model = iter_instances_and_prepare
    token = _deletion_plan.set(plan)
    try:
        result = original(collector)
    finally:
        _deletion_plan.reset(token)
    simulate_pending_commits()
    return result


def _route_delete_by_keys(
    original: Callable[..., int], query: Any, pk_list: list[Any], using: str
) -> int:
    if not pk_list or not issubclass(query.model, _models):
        return original(query, pk_list, using)
    table = query.model._meta.concrete_model
    execute = partial(original, query, using=using)
    delete = DeleteByKeys(connections[using], table, _deletion_plan.get(), pk_list, execute)
    return _listener.handle_delete(delete)


def _route_delete_by_filter(original: Callable[..., int], queryset: Any, using: str) -> int:
    if not issubclass(queryset.model, _models):
        return original(queryset, using)
    table = queryset.model._meta.concrete_model
    execute = partial(original, using=using)
    delete = DeleteByFilter(connections[using], table, _deletion_plan.get(), queryset, execute)
    return _listener.handle_delete(delete)
