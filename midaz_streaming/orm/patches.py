"""The table of this package's patches of Django, and the self-check that verifies it.

`wrap_method` refuses to patch a method of Django that is not in `PATCHES`. At start-up,
`find_incompatibilities` compares both tables with the installed Django, so that a change in its
internals is reported instead of losing events.
"""

from collections.abc import Callable, Iterator
from functools import cache, wraps
from inspect import signature, unwrap
from types import CodeType
from typing import Any, NamedTuple

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.creation import BaseDatabaseCreation
from django.db.models import Field, Model, QuerySet
from django.db.models.deletion import Collector
from django.db.models.sql import DeleteQuery, Query, UpdateQuery
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.where import WhereNode
from django.utils.connection import BaseConnectionHandler

from midaz_streaming.exceptions import StreamingError


class UnlistedPatchError(StreamingError):
    """A method of Django was to be patched without an entry in `PATCHES`."""


class Patch(NamedTuple):
    """A method of Django that this package wraps, on its class, a subclass or an instance."""

    owner: type
    name: str
    purpose: str


class Dependency(NamedTuple):
    """What this package assumes about a function of Django."""

    owner: Any
    name: str
    # Parameters that the function must have, in this order, separated by spaces.
    parameters: str = ""
    # Names that its code must use: it still calls a patched method, or sets an attribute we read.
    uses: str = ""


_BUFFER = "Discard the transaction's changes"
_DRAFT = "Tell the atomic block that it opens from one of the project's"
_SQLITE = "Release the shared lock of a SQLite connection that becomes idle"

PATCHES = (
    # Writes: see `writes`.
    Patch(Model, "_save_table", "Capture save() and create()"),
    Patch(QuerySet, "update", "Capture update() and bulk_update()"),
    Patch(UpdateQuery, "update_batch", "Capture on_delete=SET_DEFAULT and SET()"),
    Patch(QuerySet, "_insert", "Capture one batch of bulk_create()"),
    Patch(Collector, "delete", "Read the rows of a cascade before its first statement"),
    Patch(DeleteQuery, "delete_batch", "Capture a delete by primary keys"),
    Patch(QuerySet, "_raw_delete", "Capture a delete by a filter"),
    Patch(QuerySet, "get_or_create", _DRAFT),
    Patch(QuerySet, "update_or_create", _DRAFT),
    Patch(QuerySet, "bulk_create", _DRAFT),
    Patch(QuerySet, "bulk_update", _DRAFT),
    Patch(Model, "save", f"{_DRAFT}, on a tracked model that overrides it"),
    Patch(Model, "save_base", f"{_DRAFT}, on a tracked model with a parent table"),
    # Transactions: see `transactions`.
    Patch(BaseDatabaseWrapper, "commit", "Store the events before COMMIT"),
    Patch(BaseDatabaseWrapper, "set_autocommit", "Store the events before an implicit commit"),
    Patch(BaseDatabaseWrapper, "savepoint", "Note which changes precede the savepoint"),
    Patch(BaseDatabaseWrapper, "savepoint_commit", "Forget the savepoint"),
    Patch(BaseDatabaseWrapper, "savepoint_rollback", "Discard the changes after the savepoint"),
    Patch(BaseDatabaseWrapper, "rollback", _BUFFER),
    Patch(BaseDatabaseWrapper, "close", _BUFFER),
    Patch(BaseDatabaseWrapper, "connect", _BUFFER),
    # SQLite connections only: see `sqlite`.
    Patch(BaseDatabaseWrapper, "_commit", _SQLITE),
    Patch(BaseDatabaseWrapper, "_rollback", _SQLITE),
    Patch(BaseDatabaseWrapper, "_close", _SQLITE),
    Patch(BaseDatabaseWrapper, "chunked_cursor", "Keep that lock while an iterator is open"),
    # Tests.
    Patch(BaseDatabaseCreation, "destroy_test_db", "Close the relay's connection first"),
)

DEPENDENCIES = (
    Dependency(Model, "save", uses="save_base"),
    Dependency(Model, "save_base", uses="_save_parents _save_table mark_for_rollback_on_error"),
    Dependency(Model, "_save_parents", uses="_save_table"),
    Dependency(Model, "_save_table", "raw cls force_insert force_update using update_fields"),
    Dependency(QuerySet, "update", uses="_for_write _result_cache is_sliced distinct_fields"),
    Dependency(QuerySet, "bulk_update", uses="update"),
    Dependency(QuerySet, "bulk_create", uses="_batched_insert"),
    Dependency(QuerySet, "_batched_insert", uses="_insert on_conflict"),
    Dependency(QuerySet, "_insert", "objs fields returning_fields using on_conflict unique_fields"),
    Dependency(QuerySet, "_raw_delete", "using"),
    Dependency(Collector, "delete", uses="data fast_deletes field_updates instances_with_model"),
    Dependency(Collector, "delete", uses="_raw_delete delete_batch update update_batch using"),
    Dependency(DeleteQuery, "delete_batch", "pk_list using"),
    Dependency(UpdateQuery, "update_batch", "pk_list values using"),
    Dependency(transaction.Atomic, "__init__", uses="_from_testcase"),
    Dependency(transaction.Atomic, "__enter__", uses="savepoint atomic_blocks commit_on_exit"),
    Dependency(transaction.Atomic, "__exit__", uses="commit savepoint_commit savepoint_ids"),
    Dependency(transaction.Atomic, "__exit__", uses="rollback savepoint_rollback"),
    Dependency(
        transaction, "mark_for_rollback_on_error", "using", "in_atomic_block needs_rollback"
    ),
    Dependency(BaseDatabaseWrapper, "commit", uses="_commit"),
    Dependency(BaseDatabaseWrapper, "rollback", uses="_rollback"),
    Dependency(BaseDatabaseWrapper, "close", uses="_close"),
    Dependency(BaseDatabaseWrapper, "connect", uses="connection settings_dict"),
    Dependency(BaseDatabaseWrapper, "set_autocommit", "autocommit", "run_and_clear_commit_hooks"),
    Dependency(BaseDatabaseWrapper, "savepoint_commit", "sid"),
    Dependency(BaseDatabaseWrapper, "savepoint_rollback", "sid"),
    Dependency(BaseDatabaseWrapper, "on_commit", "func robust", "run_on_commit"),
    Dependency(BaseDatabaseWrapper, "execute_wrapper", uses="execute_wrappers"),
    Dependency(BaseDatabaseWrapper, "ensure_connection"),
    Dependency(BaseConnectionHandler, "all", "initialized_only"),
    Dependency(Field, "get_col", uses="cached_col"),
    Dependency(Query, "get_compiler", "using connection elide_empty"),
    Dependency(Query, "chain", "klass"),
    Dependency(Query, "clear_where", uses="where"),
    Dependency(Query, "count_active_tables", uses="alias_refcount"),
    Dependency(Query, "set_values", "fields"),
    Dependency(Query, "_gen_cols", "exprs include_external"),
    Dependency(WhereNode, "as_sql", uses="children connector negated"),
    Dependency(SQLCompiler, "setup_query", uses="select col_count"),
    Dependency(SQLCompiler, "get_converters", "expressions"),
    Dependency(SQLCompiler, "compile", "node"),
)


def wrap_method(target: object, name: str, around: Callable[..., Any]) -> None:
    """Replace the method `name` of a class or an instance by `around(original, *args, **kwargs)`.

    Raises:
        UnlistedPatchError: `target` is or derives from a class of Django, and `PATCHES` has no
            entry for the method.
    """
    classes = (target if isinstance(target, type) else type(target)).__mro__
    is_listed = any(patch.name == name and patch.owner in classes for patch in PATCHES)
    if not is_listed and any(map(_is_from_django, classes)):
        raise UnlistedPatchError(f"Add {classes[0].__name__}.{name} to {__name__}.PATCHES.")
    original = getattr(target, name)

    @wraps(original)
    def call_around(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(target, name, call_around)


@cache
def find_incompatibilities() -> list[str]:
    """Return a message for each way in which the installed Django differs from the tables."""
    dependencies = [*(Dependency(patch.owner, patch.name) for patch in PATCHES), *DEPENDENCIES]
    messages = [message for dependency in dependencies for message in _check_dependency(dependency)]
    return list(dict.fromkeys(messages))


def _check_dependency(dependency: Dependency) -> Iterator[str]:
    label = f"{dependency.owner.__name__}.{dependency.name}"
    if not hasattr(dependency.owner, dependency.name):
        yield f"{label} no longer exists"
        return
    function = unwrap(getattr(dependency.owner, dependency.name))
    if not _is_from_django(function):
        return  # Another package has wrapped it without exposing the original.
    expected = dependency.parameters.split()
    if [name for name in signature(function).parameters if name in expected] != expected:
        yield f"{label} no longer takes {', '.join(expected)}"
    for name in sorted(set(dependency.uses.split()) - _collect_names(function.__code__)):
        yield f"{label} no longer uses {name}"


def _collect_names(code: CodeType) -> set[str]:
    """Return the globals, attributes and keyword arguments that `code` uses."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _collect_names(constant)
        elif isinstance(constant, tuple):
            names.update(constant)
    return names


def _is_from_django(definition: object) -> bool:
    return getattr(definition, "__module__", "").startswith("django.")
