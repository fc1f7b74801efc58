"""A process's first write happens during shutdown, or on a new database."""

import pytest
from django.core.management import call_command

from testproject.ledger.models import Position, Transaction
from tests.conftest import use_database
from tests.processes import Processes
from tests.support import create_transaction, parametrize_databases, summarize_event
from tests.writes import get_operation_amounts


@pytest.mark.slow
@pytest.mark.parametrize("job", ["write_payment", "transaction.atomic(write_payment.run)"])
def test_first_write_in_atexit_function_is_published(processes, stream, job):
    script = f"import atexit; from tests.apps.tasks import write_payment; atexit.register({job})"
    assert "Traceback" not in processes.start_script(script).wait_for_exit()
    assert Transaction.objects.count() == 1
    assert [get_operation_amounts(record) for record in stream.read()] == [[1, 2]]


@pytest.mark.slow
def test_first_write_after_main_thread_exits_is_published(processes, stream):
    output = processes.start_script(
        """
        import threading
        from tests.apps.tasks import write_payment
        threading.Thread(target=lambda: (threading.main_thread().join(), write_payment())).start()
        """
    ).wait_for_exit()
    assert "Traceback" not in output
    assert [get_operation_amounts(record) for record in stream.read()] == [[1, 2]]


@parametrize_databases("postgresql", "sqlite")
@pytest.mark.parametrize("written_before", [False, True])
def test_first_write_on_database_added_at_run_time_is_published(sent, tmp_path, written_before):
    earlier = [summarize_event("posted", create_transaction())] if written_before else []
    sent.wait()
    with use_database("added", f"sqlite:///{tmp_path}/added.sqlite3"):
        for app in ("ledger", "midaz_streaming"):
            call_command("migrate", app, database="added", verbosity=0)
        row = Transaction.objects.using("added").create(status="APPROVED", amount=1)
        row.operations.create(amount=1)
        assert sent.summaries == [*earlier, summarize_event("posted", row)]
        assert get_operation_amounts(sent.events[-1]) == [1]


@pytest.mark.slow
def test_write_in_shell_after_failed_self_check_raises(database):
    script = """
from django.db.models.sql import Query
del Query.count_active_tables
from django.core.management import execute_from_command_line
execute_from_command_line(["manage.py", "shell", "--no-imports", "-c", '''
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db.models.sql import Query
from testproject.ledger.models import Position, Transaction
Query.count_active_tables = lambda self: 1
rows = Transaction.objects.all()
for write in (
    lambda: rows.create(amount=1),
    lambda: rows.bulk_create([Transaction(amount=1)], ignore_conflicts=True),
    lambda: rows.update(status="APPROVED"),
    rows.delete,
):
    with pytest.raises(ImproperlyConfigured, match="E010"):
        write()
Position.objects.create(alias="untracked")
'''])
"""
    row = create_transaction("PENDING")
    with Processes(
        DATABASE_URL=database,
        STREAMING_ENABLED="true",
        STREAMING_CLOUDEVENTS_SOURCE="ledger",
        STREAMING_BACKEND="tests.recorder.RecordingBackend",
    ) as processes:
        processes.start_python("-c", script).wait_for_exit()
    assert list(Transaction.objects.values_list("pk", "status")) == [(row.pk, "PENDING")]
    assert Position.objects.count() == 1
