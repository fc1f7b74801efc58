import json
from importlib import import_module
from typing import Any

from django.db import migrations, transaction
from django.db.models import F, TextField, Value

from midaz_streaming.contract import headers
from midaz_streaming.contract.event import Event
from midaz_streaming.db.clock import build_time_sql
from midaz_streaming.hub.encryption import list_encrypted_fields
from midaz_streaming.hub.ordering import compute_delivery_key, resolve_ordering_keys
from midaz_streaming.hub.sinks.signing import compute_message_id

_BATCH_SIZE = 200
split_document = import_module(f"{__package__}.0003_subjects_of_waiting_deliveries").split_document


def encrypt_subscriptions(apps: Any, editor: Any) -> None:
    """Save each subscription: its fields read plain text, and write ciphertext."""
    model = apps.get_model("midaz_streaming_hub", "Subscription")
    with transaction.atomic(editor.connection.alias):
        for subscription in model.objects.using(editor.connection.alias).select_for_update():
            subscription.save(update_fields=list_encrypted_fields(model))


def decrypt_subscriptions(apps: Any, editor: Any) -> None:
    """Restore the plain text that release 0.2.0 reads."""
    model = apps.get_model("midaz_streaming_hub", "Subscription")
    rows = model.objects.using(editor.connection.alias)
    for subscription in rows.all():
        texts = {
            "endpoint": subscription.endpoint,
            "secret": subscription.secret,
            "previous_secret": subscription.previous_secret,
            "earlier_secrets": json.dumps(subscription.earlier_secrets or []),
        }
        values = {name: Value(text, TextField()) for name, text in texts.items()}
        rows.filter(id=subscription.id).update(**values)


def fill_delivery_keys(apps: Any, editor: Any) -> None:
    """Fill `ordering_key` and `message_id`. The retention of a delivered row starts now."""
    connection = editor.connection
    model = apps.get_model("midaz_streaming_hub", "Delivery")
    rows = model.objects.using(connection.alias).filter(message_id="").order_by("id")
    rows = rows.annotate(tenant_id=F("subscription__tenant_id"))
    reversals = apps.get_model("midaz_streaming_hub", "Reversal").objects.using(connection.alias)
    statement = (
        f"UPDATE {editor.quote_name(model._meta.db_table)} SET ordering_key = %s, message_id = %s, "
        f"finished_at = CASE WHEN due IS NULL AND delivered THEN {build_time_sql(connection)} "
        "ELSE 0 END WHERE id = %s"
    )
    last_id = 0
    while batch := list(rows.filter(id__gt=last_id)[:_BATCH_SIZE]):
        last_id = batch[-1].id
        keys = resolve_ordering_keys([_build_event(row) for row in batch], reversals)
        parameters = [
            (
                compute_delivery_key(key, row.subscription_id),
                compute_message_id(row.source, row.event_id),
                row.id,
            )
            for row, key in zip(batch, keys, strict=True)
        ]
        with transaction.atomic(connection.alias), connection.cursor() as cursor:
            cursor.executemany(statement, parameters)


def _build_event(delivery: Any) -> Event:
    attributes, payload = split_document(bytes(delivery.body))
    resource, _, event_type = delivery.event_key.partition(".")
    event_headers = {
        headers.ID: delivery.event_id,
        headers.SOURCE: delivery.source,
        headers.TENANT: delivery.tenant_id,
        headers.TYPE: delivery.event_key,
        headers.RESOURCE_TYPE: resource,
        headers.EVENT_TYPE: event_type,
        headers.SUBJECT: attributes.get("subject", ""),
    }
    return Event(event_headers, payload)


class Migration(migrations.Migration):
    # The deliveries are converted in batches, so an interrupted run continues where it stopped.
    atomic = False

    dependencies = [("midaz_streaming_hub", "0004_order_history_and_api")]

    operations = [
        migrations.RunPython(
            encrypt_subscriptions, decrypt_subscriptions, hints={"model_name": "subscription"}
        ),
        migrations.RunPython(
            fill_delivery_keys, migrations.RunPython.noop, hints={"model_name": "delivery"}
        ),
    ]
