"""A django-tenants project from its first `migrate_schemas`, on Apache Kafka."""

import signal

import pytest

from tests.contrib.tenants.payments import EXPECTED_PAYMENTS, summarize_payments
from tests.processes import Processes

pytestmark = pytest.mark.slow
SETTINGS = {"DJANGO_SETTINGS_MODULE": "tests.contrib.tenants.settings"}
PAYMENT_SCRIPT = """
from tests.contrib.tenants.payments import create_payment
for name in "ab":
    create_payment(name)
"""


@pytest.mark.parametrize("lists", ["shared", "shared and tenant"])
def test_new_database_with_streaming_enabled_migrates_and_publishes(postgresql, stream, lists):
    env = SETTINGS | stream.settings | {"LISTED_IN": lists}
    with Processes(DATABASE_URL=postgresql.create("new"), **env) as processes:
        processes.start_command("migrate_schemas").wait_for_exit()
        processes.start_script(
            """
            from tests.contrib.tenants.customers.models import Customer
            for name in "ab":
                Customer.objects.create(schema_name=name)
            """
        ).wait_for_exit()
        processes.start_script(
            PAYMENT_SCRIPT
        ).wait_for_exit()  # The process's first write is inside `schema_context`.
        assert summarize_payments(stream.read()) == EXPECTED_PAYMENTS
        assert (
            "Nothing needs attention" in processes.start_command("streaming_status").wait_for_exit()
        )

        killed_script = """
            import os, signal
            from django_tenants.utils import schema_context
            from tests.apps.bank.models import Transfer
            with schema_context("b"):
                row = Transfer.objects.create(pk=2, status="APPROVED", amount=30)
                row.operations.create(amount=30)
                os.kill(os.getpid(), signal.SIGKILL)
            """
        processes.start_script(killed_script).wait_for_exit(-signal.SIGKILL)
        processes.start_command("streaming_relay", "--once").wait_for_exit()
        assert summarize_payments(stream.read()) == [*EXPECTED_PAYMENTS, ("b", "30", [30])]


def test_app_only_in_tenant_apps_reports_check_error(bare_processes):
    enabled = {
        "STREAMING_ENABLED": "true",
        "STREAMING_CLOUDEVENTS_SOURCE": "ledger",
        "STREAMING_BACKEND": "tests.recorder.RecordingBackend",
    }
    output = bare_processes.start_command(
        "check", LISTED_IN="tenant", **SETTINGS, **enabled
    ).wait_for_exit(1)
    assert "midaz_streaming.E008" in output
    assert "SHARED_APPS" in output
