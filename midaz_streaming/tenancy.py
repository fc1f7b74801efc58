"""Support for projects that isolate tenants by schema or by row-level security."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple, Protocol

from django.db import router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from midaz_streaming.conf import conf
from midaz_streaming.exceptions import StreamingError
lazy from midaz_streaming.db import sql


class TenantScope(NamedTuple):
    """Where rows are read: a tenant's schema, and the argument of the tenant context."""

    schema: str = ""
    tenant: str = ""


class TenantScopeError(StreamingError):
    """Rows could not be read in a tenant's scope. `error` is the underlying exception."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class SchemaProvider(Protocol):
    """The interface to a package that gives each tenant its own schema."""

    def get_current_schema(self, connection: BaseDatabaseWrapper) -> str:
        """Return the active schema, or an empty string if `connection` has no tenant schemas."""

    def get_public_schema(self) -> str:
        """Return the schema of the shared tables."""

    def use_schema(self, using: str, schema: str) -> AbstractContextManager[object]:
        """Return a context manager that activates `schema` on the database `using`."""

    def is_tenant_model(self, model: type[Model]) -> bool:
        """Return whether each tenant's schema has a table for `model`."""

    def list_tenant_schemas(self, using: str) -> list[str]:
        """Return the sorted schemas of all tenants, without the public one."""


_provider: SchemaProvider | None = None


def register_schema_provider(provider: SchemaProvider) -> None:
    """Use `provider` for every schema operation of this module."""
    global _provider
    _provider = provider


def make_tenant_scope(schema: str, tenant: str) -> TenantScope:
    """Return the scope of a write. `tenant` matters only with `STREAMING_TENANT_CONTEXT`."""
    return TenantScope(schema, tenant if conf.tenant_context else "")


def get_current_schema(connection: BaseDatabaseWrapper) -> str:
    """Return the active schema, or an empty string if `connection` has no tenant schemas."""
    return _provider.get_current_schema(connection) if _provider else ""


def get_public_schema(connection: BaseDatabaseWrapper) -> str:
    """Return the shared schema, or an empty string if `connection` has no tenant schemas."""
    if _provider and _provider.get_current_schema(connection):
        return _provider.get_public_schema()
    return ""


def get_tenant_schema(connection: BaseDatabaseWrapper) -> str:
    """Return the active schema if it is a tenant's, and otherwise an empty string."""
    schema = get_current_schema(connection)
    return "" if schema == get_public_schema(connection) else schema


def use_schema(connection: BaseDatabaseWrapper, schema: str) -> AbstractContextManager[object]:
    """Activate `schema` in a block. Does nothing if `connection` has no tenant schemas."""
    if _provider and schema and _provider.get_current_schema(connection) not in ("", schema):
        return _provider.use_schema(connection.alias, schema)
    return nullcontext()


def use_public_schema(connection: BaseDatabaseWrapper) -> AbstractContextManager[object]:
    """Activate the shared schema in a block, if `connection` has tenant schemas."""
    return use_schema(connection, get_public_schema(connection))


def list_tenant_schemas(using: str) -> list[str]:
    """Return the sorted schemas of all tenants on the database `using`."""
    return _provider.list_tenant_schemas(using) if _provider else []


def is_shared_model(connection: BaseDatabaseWrapper, model: type[Model]) -> bool:
    """Return whether the routers migrate `model` on `connection`, outside tenants' schemas."""
    with use_public_schema(connection):
        return router.allow_migrate_model(connection.alias, model)


def is_per_schema(connection: BaseDatabaseWrapper, model: type[Model]) -> bool:
    """Return whether each tenant has its own table for `model` on `connection`."""
    if _provider and _provider.get_current_schema(connection):
        return _provider.is_tenant_model(model)
    return False


@contextmanager
def enter_tenant_scope(connection: BaseDatabaseWrapper, scope: TenantScope) -> Iterator[None]:
    """Activate `scope`. The tenant context runs in a transaction, so it can use `SET LOCAL`."""
    with ExitStack() as stack:
        if conf.tenant_context:
            if not scope.tenant:
                raise LookupError("STREAMING_TENANT_CONTEXT needs a tenant, and there is none")
            if connection.get_autocommit():
                stack.enter_context(transaction.atomic(connection.alias))
            stack.enter_context(conf.tenant_context(scope.tenant))
        stack.enter_context(use_schema(connection, scope.schema))
        yield


def describe_missing_context(connection: BaseDatabaseWrapper, models: list[type[Model]]) -> str:
    """Return an error message if `models` need `STREAMING_TENANT_CONTEXT` and it is not set."""
    if get_current_schema(connection) or conf.is_set("tenant_context"):
        return ""
    if isolation := describe_tenant_isolation(connection, models):
        return (
            f"{isolation}, so an event could be read as the wrong tenant. Set "
            "STREAMING_TENANT_CONTEXT, or set it to None if every connection of this project sees "
            "the same rows."
        )
    return ""


def describe_tenant_isolation(connection: BaseDatabaseWrapper, models: list[type[Model]]) -> str:
    """Describe how PostgreSQL isolates tenants in a table of `models`, or return ""."""
    if connection.vendor != "postgresql":
        return ""
    rows = sql.execute_sql(
        connection,
        "SELECT relname, bool_or(relrowsecurity) FROM pg_class WHERE relname = ANY(%s) "
        "AND relkind IN ('r', 'p') AND relpersistence <> 't' GROUP BY relname "
        "HAVING bool_or(relrowsecurity) OR COUNT(*) > 1 ORDER BY relname LIMIT 1",
        [[model._meta.db_table for model in models]],
    )
    if not rows:
        return ""
    [(table, has_row_security)] = rows
    if has_row_security:
        return f"The table {table} has row-level security"
    return f"The table {table} is in several schemas"
