"""Models on views, and routers whose answer depends on the active tenant."""

from contextvars import ContextVar

from testproject.ledger.models import Transaction
from tests.support import create_transaction, parametrize_databases, summarize_event
from tests.writes import (
    build_upsert_options,
    execute_sql,
    parametrize_write_methods,
    prepare_approval,
)

is_in_tenant = ContextVar("is_in_tenant", default=False)


class SchemaRouter:
    """Like django-pgschemas' router, it answers for the schema that is active."""

    def allow_migrate(self, db, app_label, **hints):
        return not (app_label == "midaz_streaming" and is_in_tenant.get())


def test_first_write_inside_tenant_finds_the_shared_outbox(sent, configure):
    configure(DATABASE_ROUTERS=[SchemaRouter()], STREAMING_TENANT_RESOLVER=lambda: "acme")
    token = is_in_tenant.set(True)
    try:
        row = create_transaction()
    finally:
        is_in_tenant.reset(token)
    assert sent.summaries == [summarize_event("posted", row)]


@parametrize_databases("postgresql")
@parametrize_write_methods("create", "save", "update", "bulk_create", "update_conflicts")
def test_writes_to_updatable_view_are_published(sent, way):
    execute_sql("ALTER TABLE ledger_transaction RENAME TO base_table")
    execute_sql("CREATE VIEW ledger_transaction AS SELECT * FROM base_table")
    try:
        payment = prepare_approval(way)
        payment.write()
        new = Transaction(status="APPROVED", amount=1)
        Transaction.objects.bulk_create([new], **build_upsert_options())
        assert sorted(sent.summaries) == sorted([payment.summary, summarize_event("posted", new)])
    finally:
        execute_sql("DROP VIEW ledger_transaction")
        execute_sql("ALTER TABLE base_table RENAME TO ledger_transaction")
