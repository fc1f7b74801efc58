"""The subscriptions and deliveries that formats 1 and 2 stored migrate whole."""

import json
import subprocess
import sys
import textwrap

import pytest
from django.contrib.auth.models import User
from django.core.management import call_command
from standardwebhooks import Webhook

from midaz_streaming.hub.models import BLOCKED, Delivery, Subscription
from tests.conftest import require_programs, use_database
from tests.integration.hub.conftest import (
    DELIVERIES_URL,
    SUBSCRIPTIONS_URL,
    build_event,
    match_events,
)
from tests.integration.hub.test_encryption import dump_tables
from tests.processes import ROOT
from tests.servers import MissingProgramError, wait_until

pytestmark = pytest.mark.slow
FORMAT_1, FORMAT_2 = "6e72a6c", "c81a01f"
PRELUDE = """\
import json, os, django; django.setup()
from django.core.management import call_command
from django.db import transaction
from midaz_streaming.hub import matching
from midaz_streaming.hub.models import Delivery, Subscription
from midaz_streaming.testing import build_event
assert matching.__file__.startswith(os.getcwd())

def store_event(subject, key="transaction.posted", **data):
    data |= {"description": "Pão 🧀", "data": {"subject": "inner"}}
    event = build_event(key, data, tenant_id="acme", subject=subject, source="ledger")
    with transaction.atomic():
        matching.Matcher("default", len)([event])

def print_rows():
    rows = [list(model.objects.order_by("id").values()) for model in (Subscription, Delivery)]
    secrets = [row.signing_secrets() for row in Subscription.objects.order_by("id")]
    encode = lambda value: value.hex() if isinstance(value, bytes | memoryview) else str(value)
    print(json.dumps([*rows, secrets], default=encode))
"""


@pytest.fixture(scope="session")
def extract_release(tmp_path_factory):
    def extract_commit(commit):
        directory = tmp_path_factory.getbasetemp() / f"hub-release-{commit}"
        if not directory.exists():
            archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
            with require_programs():
                if archive.returncode:
                    raise MissingProgramError(f"This clone's history lacks commit {commit}.")
            directory.mkdir()
            subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
        return directory

    return extract_commit


@pytest.fixture
def database(request, commit, tmp_path, django_db_blocker):
    """A database without tables."""
    url = f"sqlite:///{tmp_path}/db.sqlite3"
    if request.param != "sqlite":
        url = request.getfixturevalue(request.param).create(f"hub_upgrade_{commit}")
    with django_db_blocker.unblock(), use_database("default", url):
        yield url


def assert_same_values(model, old_rows):
    def encode_value(value):
        return bytes(value).hex() if isinstance(value, bytes | memoryview) else str(value)

    rows = list(model.objects.order_by("id").values(*old_rows[0]))
    assert json.loads(json.dumps(rows, default=encode_value)) == old_rows


@pytest.mark.parametrize(
    ("database", "commit"),
    [
        ("postgresql", FORMAT_1),
        ("sqlite", FORMAT_1),
        ("mariadb", FORMAT_1),
        ("postgresql", FORMAT_2),
        ("sqlite", FORMAT_2),
        ("mariadb", FORMAT_2),
        ("mysql", FORMAT_2),
    ],
    indirect=["database"],
)
def test_released_rows_migrate_whole_and_are_sent_in_order(
    database, commit, extract_release, bare_processes, receiver, start_sending, client
):
    def run_release(code):
        directory = extract_release(commit)
        output = subprocess.check_output(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
            cwd=directory,
            env=bare_processes.env | {"DATABASE_URL": database, "PYTHONPATH": str(directory)},
        )
        return json.loads(output or "null")

    old_subscriptions, old_deliveries, old_secrets = run_release(f"""
        call_command("migrate", "midaz_streaming_hub", verbosity=0, skip_checks=True)
        for path, enabled in (("/t0ken", True), ("/off", False)):
            subscription = Subscription.objects.create(
                tenant_id="acme", event_types=["*"], endpoint="{receiver.url}" + path,
                enabled=enabled,
            )
            subscription.rotate_secret()
            subscription.rotate_secret()
        for subject in ("sent", "refused", "waiting-é"):
            store_event(subject)
        store_event("reversal", "transaction.reverted", parentTransactionId="refused")
        sent, refused, *_ = Delivery.objects.filter(subscription__enabled=True).order_by("id")
        Delivery.objects.filter(pk=sent.pk).update(
            due=None, delivered=True, created=0, last_error="HTTP 200"
        )
        Delivery.objects.filter(pk=refused.pk).update(due=None, attempts=1, last_error="Too large")
        for body in (
            b'{{"subject": "spaced", "data": {{"a": 1}}}}',
            b'{{"subject": "broken", "data": {{\\xff}}',
        ):
            Delivery.objects.create(subscription=subscription, created=0, due=0, body=body)
        print_rows()
    """)

    for app_label in ("midaz_streaming_hub", "admin", "auth", "sessions"):
        call_command("migrate", app_label, verbosity=0)
    assert_same_values(Subscription, old_subscriptions)
    assert_same_values(Delivery, old_deliveries)
    assert [
        row.list_signing_secrets() for row in Subscription.objects.order_by("id")
    ] == old_secrets
    assert not [text for text in ("t0ken", "whsec_") if text in dump_tables()]
    if commit == FORMAT_1:
        assert Delivery.objects.filter(subject__in=["spaced", "broken"]).count() == 2
    active = Subscription.objects.get(enabled=True)

    client.force_login(User.objects.create_superuser("root"))
    for model, url in ((Subscription, SUBSCRIPTIONS_URL), (Delivery, DELIVERIES_URL)):
        for pk in model.objects.values_list("pk", flat=True):
            assert client.get(f"{url}{pk}/change/").status_code == 200
    assert len(client.get(DELIVERIES_URL, {"q": "waiting-é"}).context["cl"].result_list) == 2

    if commit == FORMAT_2:
        call_command("migrate", "midaz_streaming_hub", "0003", verbosity=0)
        assert run_release("print_rows()") == [old_subscriptions, old_deliveries, old_secrets]
        call_command("migrate", "midaz_streaming_hub", verbosity=0)
        run_release("""
            store_event("later")
            Subscription.objects.create(tenant_id="other", endpoint="https://example.com")
        """)
        assert Subscription.objects.get(tenant_id="other").endpoint == "https://example.com"
    else:
        match_events(
            build_event("new", data={"description": "Pão 🧀"}, tenantid="acme", subject="later")
        )
    active.rotate_secret()
    match_events(build_event("blocked", tenantid="acme", subject="refused"))
    start_sending()
    wait_until(lambda: active.deliveries.filter(delivered=True).count() == 3)
    wait_until(lambda: active.deliveries.filter(due=BLOCKED).count() == 2)
    assert list(receiver.calls) == ["/t0ken"]
    calls = receiver.calls["/t0ken"]
    assert sorted(call.event["subject"] for call in calls) == ["later", "waiting-é"]
    assert {row["body"] for row in old_deliveries} & {call.body.hex() for call in calls}
    assert Delivery.objects.filter(message_id__in=[call.headers["webhook-id"] for call in calls])
    for call in calls:
        for secret in (*old_secrets[0], active.secret):
            event = Webhook(secret).verify(call.body, call.headers)
            assert event["data"]["description"] == "Pão 🧀"
