"""Two ways to isolate tenants on PostgreSQL, as a project would implement them."""

from contextlib import contextmanager

from django.db import transaction

from tests.writes import execute_sql

TABLES = ("bank_transfer", "bank_leg", "bank_share")


class Policies:
    """Row-level security, with a setting that lasts until the transaction ends."""

    install = [
        "ALTER TABLE bank_transfer ENABLE ROW LEVEL SECURITY",
        "ALTER TABLE bank_leg ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY own ON bank_transfer USING (tenant = current_setting('app.tenant', true))",
        "CREATE POLICY own ON bank_leg USING (transfer_id IN (SELECT id FROM bank_transfer))",
    ]
    remove = [
        "DROP POLICY own ON bank_leg",
        "DROP POLICY own ON bank_transfer",
        "ALTER TABLE bank_transfer DISABLE ROW LEVEL SECURITY",
        "ALTER TABLE bank_leg DISABLE ROW LEVEL SECURITY",
    ]
    keys = {"a": 1, "b": 2}

    @staticmethod
    @contextmanager
    def enter(name):
        with transaction.atomic():
            execute_sql("SELECT set_config('app.tenant', %s, true)", [name])
            yield

    @staticmethod
    def get_current_tenant():
        return execute_sql("SELECT current_setting('app.tenant', true)")[0][0]


class Schemas:
    """A schema for each tenant, chosen by the session's search path."""

    install = [
        statement
        for name in "ab"
        for statement in (
            f"CREATE SCHEMA {name}",
            *(f"CREATE TABLE {name}.{item} (LIKE {item} INCLUDING ALL)" for item in TABLES),
        )
    ]
    remove = ["DROP SCHEMA a, b CASCADE"]
    keys = {"a": 1, "b": 1}

    @staticmethod
    @contextmanager
    def enter(name):
        [(outer,)] = execute_sql("SHOW search_path")
        execute_sql("SELECT set_config('search_path', %s, false)", [f"{name}, public"])
        try:
            yield
        finally:
            execute_sql("SELECT set_config('search_path', %s, false)", [outer])

    @staticmethod
    def get_current_tenant():
        return execute_sql("SELECT current_schema()")[0][0]
