"""Encryption at rest, and the handling of missing, wrong and rotated keys."""

import json
import time

import pytest
from cryptography.fernet import Fernet
from django.conf import settings
from django.core import serializers
from django.core.exceptions import FieldError, ValidationError
from django.core.management import CommandError, call_command
from django.db import connection

from midaz_streaming.hub.encryption import DecryptionError, check_keys
from midaz_streaming.hub.models import Attempt, Delivery, Subscription
from midaz_streaming.hub.status import find_problems
from tests.integration.hub.conftest import (
    DATABASES,
    DELIVERIES_URL,
    SUBSCRIPTIONS_URL,
    ApiClient,
    create_subscription,
    queue_deliveries,
    run_action,
    run_dispatcher,
)
from tests.servers import wait_until
from tests.support import parametrize_databases

NEW_KEY = Fernet.generate_key().decode()


def dump_tables():
    rows = []
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names():
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            rows += cursor.fetchall()
    return repr(rows)


def read_values():
    return list(Subscription.objects.order_by("id").values()), list(Attempt.objects.values())


@parametrize_databases(*DATABASES)
def test_dump_has_no_secret_before_or_after_reencryption(
    database, receiver, allow_private_sinks, configure
):
    receiver.set_response("/t0ken", 200, body=b"Thanks from /t0ken")
    subscription = create_subscription(f"{receiver.url}/t0ken", headers={"X-Key": "h3ader"})
    create_subscription("queue", sink="sqs", role_arn="arn:r0le", client_key="pr1vate")
    for _ in range(2):
        subscription.rotate_secret()
    queue_deliveries(subscription)
    with run_dispatcher():
        wait_until(Attempt.objects.exists)
    fixture = serializers.serialize("json", Subscription.objects.all())
    secrets = ["t0ken", "h3ader", "arn:r0le", "pr1vate", *subscription.list_signing_secrets()]
    assert not [secret for secret in secrets if secret in dump_tables() + fixture]
    for loaded in serializers.deserialize("json", fixture):
        loaded.save()
    assert Subscription.objects.get(sink="webhook").list_signing_secrets() == secrets[-3:]
    values = read_values()

    configure(STREAMING_HUB_ENCRYPTION_KEYS=[NEW_KEY, settings.STREAMING_HUB_ENCRYPTION_KEYS])
    call_command("streaming_hub_reencrypt")
    configure(STREAMING_HUB_ENCRYPTION_KEYS=[NEW_KEY])
    assert read_values() == values
    assert not [secret for secret in secrets if secret in dump_tables()]


def test_wrong_key_makes_deliveries_wait_and_status_names_it(
    superuser_client, receiver, allow_private_sinks, configure, caplog, capsys
):
    old_key = settings.STREAMING_HUB_ENCRYPTION_KEYS
    subscription = create_subscription(f"{receiver.url}/old")
    delivery = queue_deliveries(subscription)
    configure(STREAMING_HUB_ENCRYPTION_KEYS=[NEW_KEY])
    queue_deliveries(create_subscription(f"{receiver.url}/new"))
    with run_dispatcher():
        wait_until(lambda: "no key in STREAMING_HUB_ENCRYPTION_KEYS decrypts" in caplog.text)
        wait_until(lambda: receiver.calls["/new"])
        time.sleep(0.1)
    assert "/old" not in receiver.calls
    assert Delivery.objects.get(pk=delivery.pk).attempts == 0
    [problem] = find_problems()
    assert "decrypts 1 subscription" in problem.cause
    with pytest.raises((CommandError, SystemExit)):
        call_command("streaming_status", "--json")
    report = capsys.readouterr().out
    assert problem.cause in [entry["problem"] for entry in json.loads(report)["problems"]]
    assert NEW_KEY not in report
    with pytest.raises(DecryptionError, match="Add the key"):
        _ = Subscription.objects.get(pk=subscription.pk).secret
    for url in (
        f"{SUBSCRIPTIONS_URL}?q=default",
        f"{SUBSCRIPTIONS_URL}{subscription.pk}/change/",
        f"{DELIVERIES_URL}{delivery.pk}/change/",
    ):
        assert "no key in STREAMING_HUB_ENCRYPTION_KEYS" in superuser_client.get(url).text
    for action in ("rotate_secret", "revoke_old_secrets", "send_test_event"):
        [(_, text)] = run_action(superuser_client, SUBSCRIPTIONS_URL, action, subscription)
        assert "STREAMING_HUB_ENCRYPTION_KEYS" in text
    ApiClient(superuser_client, "default").send_request("GET", "subscriptions", status=503)
    with pytest.raises(CommandError, match="decrypts 2 values"):
        call_command("streaming_hub_reencrypt")
    Subscription.objects.get(pk=subscription.pk).save()

    configure(STREAMING_HUB_ENCRYPTION_KEYS=[NEW_KEY, old_key])
    assert find_problems() == []
    with run_dispatcher():
        wait_until(lambda: receiver.calls["/old"])


def test_encrypted_field_refuses_lookups_and_pasted_ciphertext(database):
    create_subscription("https://example.com/t0ken")
    with pytest.raises(FieldError, match="is encrypted"):
        Subscription.objects.filter(endpoint="https://example.com/t0ken")
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT endpoint FROM {Subscription._meta.db_table}")
        [ciphertext] = cursor.fetchone()
    with pytest.raises(ValidationError, match="must not start with"):
        Subscription(tenant_id="other", event_types=["*"], endpoint=ciphertext).full_clean()


def test_malformed_key_is_reported_without_its_value(configure):
    configure(STREAMING_HUB_ENCRYPTION_KEYS=f"{NEW_KEY}, hunter2")
    [error] = check_keys()
    assert "Key 2 of" in error.msg and "hunter2" not in error.msg


@pytest.mark.slow
def test_missing_key_stops_migrate_and_application_server(bare_processes, tmp_path):
    env = {"STREAMING_HUB_ENCRYPTION_KEYS": "", "DATABASE_URL": f"sqlite:///{tmp_path}/db"}
    for process in (
        bare_processes.start_command("migrate", **env),
        bare_processes.start_python("-c", "import django; django.setup()", **env),
    ):
        output = process.wait_for_exit(1)
        assert "needs STREAMING_HUB_ENCRYPTION_KEYS" in output and "generate_key" in output
