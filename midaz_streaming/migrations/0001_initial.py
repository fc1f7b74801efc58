from django.db import migrations, models

from midaz_streaming.db.storage import build_compression_operation


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="InboxMark",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("created", models.BigIntegerField(db_index=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="OutboxEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("created", models.BigIntegerField()),
                ("due", models.BigIntegerField(null=True)),
                ("attempts", models.IntegerField(db_default=0)),
                ("last_error", models.TextField(db_default="")),
                ("event_id", models.CharField(max_length=256)),
                ("event_key", models.TextField()),
                ("body", models.BinaryField()),
                ("topic", models.CharField(max_length=249)),
                ("partition_key", models.TextField()),
                ("headers", models.TextField()),
                ("family", models.BigIntegerField()),
                ("opens", models.BooleanField()),
                (
                    "reason",
                    models.CharField(
                        choices=[
                            ("tenant", "Empty or illegal tenant"),
                            ("hook", "Payload hook failed"),
                            ("too_large", "Payload over 1 MiB"),
                            ("payload", "Stored value has no spelling"),
                            ("refused", "Refused by the broker"),
                        ],
                        db_default="",
                        max_length=16,
                    ),
                ),
                ("row_key", models.CharField(db_default="", max_length=1024)),
            ],
            options={
                "verbose_name": "outbox event",
                "permissions": (
                    ("requeue_outboxevent", "Can requeue parked events"),
                    ("discard_outboxevent", "Can discard parked events"),
                ),
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["due"], name="midaz_outbox_due"),
                    models.Index(fields=["family", "id"], name="midaz_outbox_family"),
                ],
            },
        ),
        build_compression_operation("midaz_streaming", "outboxevent"),
    ]
