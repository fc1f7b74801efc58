import json
import re
from typing import Any
from uuid import UUID

from django.conf import settings
from django.contrib.auth import get_user_model
from django.db import migrations, models

from midaz_streaming.conf import conf
from midaz_streaming.contract.ordering import get_resource, hash_ordering_key
from midaz_streaming.db.sql import execute_sql
from midaz_streaming.db.vendors import list_table_schemas
from midaz_streaming.models.base import EscapedTextField, PartialIndex, escape_text
lazy from midaz_streaming.outbox.event_log import compute_entry_key, hash_row_id

DISCARDED = 3
ADMIN_LOG_TABLE = "django_admin_log"
ADMIN_DELETION = 3
DISCARD_PATTERN = re.compile(
    r"\S+ \S+; subject: (?P<subject>.*); tenant: (?P<tenant>.*); parked for: (?P<label>[^;]*)"
)


def mark_earlier_use(apps: Any, editor: Any) -> None:
    """Add the checkpoint with an empty topic, if the outbox has ever had a row."""
    alias = editor.connection.alias
    outbox = apps.get_model("midaz_streaming", "OutboxEvent").objects.using(alias)
    probe = outbox.create(created=0, ordering_key=0, is_first_in_group=False, body=b"")
    outbox.filter(id=probe.id).delete()
    if probe.id > 1:
        apps.get_model("midaz_streaming", "EventLogCheckpoint").objects.using(alias).create()


def read_admin_discards(connection: Any, schema: str) -> list[Any]:
    """Return the discards in the admin's history, each with its time and the user's name."""
    quote = connection.ops.quote_name
    prefix = f"{quote(schema)}." if schema else ""
    user_model: Any = get_user_model()
    user_table = quote(user_model._meta.db_table)
    if schema in list_table_schemas(connection, user_model._meta.db_table):
        user_table = prefix + user_table
    type_table = "django_content_type"
    if schema in list_table_schemas(connection, type_table):
        type_table = prefix + type_table
    joins = (
        f"FROM {prefix}{ADMIN_LOG_TABLE} log JOIN {type_table} t ON t.id = log.content_type_id "
        f"AND t.app_label = 'midaz_streaming' AND t.model = 'outboxevent' "
        f"AND log.action_flag = {ADMIN_DELETION}"
    )
    # In a new project, the user table may not be fully migrated yet.
    if not execute_sql(connection, f"SELECT 1 {joins} LIMIT 1"):
        return []
    username = quote(user_model._meta.get_field(user_model.USERNAME_FIELD).column)
    return execute_sql(
        connection,
        f"SELECT log.object_repr, log.change_message, log.action_time, u.{username} {joins} "
        f"JOIN {user_table} u ON u.{quote(user_model._meta.pk.column)} = log.user_id",
    )


def parse_discard_details(change_message: str) -> list[str]:
    """Return the subject, tenant and reason label that a discard's message has, if any."""
    try:
        match = DISCARD_PATTERN.fullmatch(json.loads(change_message)[0]["deleted"]["object"])
    except ValueError, LookupError, TypeError:
        match = None
    values = match.groups() if match else ("", "", "")
    return ["" if value == "none" else value for value in values]


def copy_discards(apps: Any, editor: Any) -> None:
    """Copy the discards from the admin's history, which recorded them before the event log."""
    connection = editor.connection
    entry_model = apps.get_model("midaz_streaming", "EventLogEntry")
    reason_field = apps.get_model("midaz_streaming", "OutboxEvent")._meta.get_field("reason")
    reasons = {label: value for value, label in reason_field.choices}
    schemas = list_table_schemas(connection, ADMIN_LOG_TABLE)
    entries = []
    for schema in schemas:
        for description, message, time, username in read_admin_discards(connection, schema):
            event_key, _, event_id = description.partition(" ")
            try:
                entry_id = UUID(event_id)
            except ValueError:
                continue
            subject, tenant, label = parse_discard_details(message)
            if settings.USE_TZ and time.tzinfo is None:
                time = time.replace(tzinfo=connection.timezone)
            resource = get_resource(event_key)
            source = conf.cloudevents_source
            entries.append(
                entry_model(
                    event_id=entry_id,
                    row_hash=hash_row_id(subject),
                    ordering_key=compute_entry_key(
                        source, resource, hash_ordering_key(resource, subject)
                    ),
                    sequence=0,
                    event_time=(entry_id.int >> 80) * 1000,  # The timestamp of a UUIDv7.
                    logged_at=int(time.timestamp() * 1000),
                    kind=DISCARDED,
                    source=source,
                    event_key=event_key,
                    subject=escape_text(subject),
                    tenant=escape_text(tenant),
                    schema_name=schema if len(schemas) > 1 else "",
                    actor=escape_text(str(username)),
                    reason=reasons.get(label, ""),
                )
            )
    entry_model.objects.using(connection.alias).bulk_create(entries, 500, ignore_conflicts=True)


def rename_field(old_name: str, new_name: str, field: Any) -> list[Any]:
    """Return the state operations that rename an outbox field and keep its column."""
    return [
        migrations.RenameField("outboxevent", old_name, new_name),
        migrations.AlterField("outboxevent", new_name, field),
    ]


class Migration(migrations.Migration):
    dependencies = [
        ("midaz_streaming", "0002_one_sweeper"),
    ]

    operations = [
        # Only the fields' names change, and their columns stay.
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RemoveIndex("outboxevent", "midaz_outbox_sweep"),
                migrations.RemoveIndex("outboxevent", "midaz_outbox_family"),
                *rename_field(
                    "due", "available_at", models.BigIntegerField(db_column="due", null=True)
                ),
                *rename_field("family", "ordering_key", models.BigIntegerField(db_column="family")),
                *rename_field("opens", "is_first_in_group", models.BooleanField(db_column="opens")),
                migrations.AddIndex(
                    "outboxevent",
                    models.Index(fields=["topic", "available_at", "id"], name="midaz_outbox_sweep"),
                ),
                migrations.AddIndex(
                    "outboxevent",
                    models.Index(fields=["ordering_key", "id"], name="midaz_outbox_family"),
                ),
            ]
        ),
        migrations.AddField("outboxevent", "digest", models.BinaryField(null=True)),
        migrations.CreateModel(
            name="DeliveryError",
            fields=[
                ("topic", models.CharField(max_length=249, primary_key=True, serialize=False)),
                ("message", models.TextField()),
                ("failed_at", models.BigIntegerField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="EventLogCheckpoint",
            fields=[
                ("topic", models.CharField(max_length=249, primary_key=True, serialize=False)),
                ("state", models.TextField()),
            ],
            options={"default_permissions": ()},
        ),
        # The last table, because relays take it as the sign that the migration is applied.
        migrations.CreateModel(
            name="EventLogEntry",
            fields=[
                ("event_id", models.UUIDField(primary_key=True, serialize=False)),
                ("row_hash", models.BigIntegerField()),
                ("ordering_key", models.BigIntegerField()),
                ("sequence", models.BigIntegerField()),
                ("event_time", models.BigIntegerField()),
                ("logged_at", models.BigIntegerField()),
                ("retention_start", models.BigIntegerField(null=True)),
                ("offset", models.BigIntegerField(null=True)),
                ("partition", models.IntegerField(null=True)),
                (
                    "kind",
                    models.SmallIntegerField(
                        choices=[
                            (1, "Delivered"),
                            (2, "Found on the topic"),
                            (3, "Discarded"),
                            (4, "Suppressed"),
                            (5, "Created as canceled"),
                        ]
                    ),
                ),
                ("source", models.TextField()),
                ("event_key", EscapedTextField()),
                ("schema_version", EscapedTextField()),
                ("subject", EscapedTextField()),
                ("row_id", EscapedTextField()),
                ("tenant", EscapedTextField()),
                ("schema_name", models.TextField()),
                ("digest", models.BinaryField()),
                ("actor", EscapedTextField(db_default="")),
                ("reason", models.CharField(db_default="", max_length=16)),
            ],
            options={
                "verbose_name_plural": "event log entries",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["row_hash", "sequence"], name="midaz_log_row"),
                    models.Index(fields=["ordering_key", "sequence"], name="midaz_log_ordering"),
                    PartialIndex(
                        fields=["kind", "retention_start"],
                        condition=models.Q(retention_start__isnull=False)
                        | models.Q(kind=DISCARDED),
                        name="midaz_log_retention",
                    ),
                ],
            },
        ),
        migrations.RunPython(
            mark_earlier_use, migrations.RunPython.noop, hints={"model_name": "outboxevent"}
        ),
        migrations.RunPython(
            copy_discards, migrations.RunPython.noop, hints={"model_name": "outboxevent"}
        ),
    ]
