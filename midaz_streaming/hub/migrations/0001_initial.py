import django.db.models.deletion
from django.db import migrations, models

import midaz_streaming.hub.sinks.signing
from midaz_streaming.db.storage import build_compression_operation


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Subscription",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("tenant_id", models.CharField(db_index=True, max_length=256)),
                (
                    "event_types",
                    models.JSONField(
                        default=list, help_text="Keys or patterns, such as transaction.*"
                    ),
                ),
                (
                    "source",
                    models.CharField(
                        blank=True, help_text="One producer; blank for all.", max_length=223
                    ),
                ),
                (
                    "sink",
                    models.CharField(
                        choices=[("webhook", "Webhook"), ("eventbridge", "EventBridge")],
                        default="webhook",
                        max_length=16,
                    ),
                ),
                (
                    "endpoint",
                    models.CharField(
                        help_text="A webhook's URL, or a bus's name or ARN.", max_length=2048
                    ),
                ),
                (
                    "secret",
                    models.CharField(
                        default=midaz_streaming.hub.sinks.signing.generate_secret,
                        editable=False,
                        max_length=128,
                    ),
                ),
                ("previous_secret", models.CharField(blank=True, editable=False, max_length=128)),
                ("rotated_at", models.DateTimeField(editable=False, null=True)),
                ("enabled", models.BooleanField(default=True, editable=False)),
                ("failing_since", models.DateTimeField(editable=False, null=True)),
                ("paused_until", models.BigIntegerField(default=0, editable=False)),
            ],
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("created", models.BigIntegerField()),
                ("due", models.BigIntegerField(null=True)),
                ("attempts", models.IntegerField(db_default=0)),
                ("last_error", models.TextField(db_default="")),
                ("event_id", models.CharField(max_length=256)),
                ("event_key", models.TextField()),
                ("body", models.BinaryField()),
                ("source", models.CharField(max_length=223)),
                ("delivered", models.BooleanField(db_default=False)),
                (
                    "subscription",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="deliveries",
                        to="midaz_streaming_hub.subscription",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "deliveries",
                "permissions": (("replay_delivery", "Can replay deliveries"),),
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["subscription", "due"], name="midaz_delivery_due"),
                    models.Index(fields=["created"], name="midaz_delivery_created"),
                ],
            },
        ),
        build_compression_operation("midaz_streaming_hub", "delivery"),
    ]
