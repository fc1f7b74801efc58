import django.core.validators
import django.db.models.deletion
from django.db import migrations, models

import midaz_streaming.hub.encryption
import midaz_streaming.hub.sinks
import midaz_streaming.hub.sinks.signing
import midaz_streaming.models.base


class Migration(migrations.Migration):
    dependencies = [
        ("midaz_streaming_hub", "0003_subjects_of_waiting_deliveries"),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="delivery",
            options={
                "default_permissions": ("view",),
                "permissions": (
                    ("replay_delivery", "Can replay deliveries"),
                    ("skip_delivery", "Can skip deliveries"),
                ),
                "verbose_name_plural": "deliveries",
            },
        ),
        migrations.AddField(
            model_name="delivery",
            name="finished_at",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="delivery",
            name="message_id",
            field=models.CharField(db_default="", max_length=36),
        ),
        migrations.AddField(
            model_name="delivery",
            name="ordering_key",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="delivery",
            name="sort_order",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="subscription",
            name="ca_certificate",
            field=models.TextField(
                blank=True, db_default="", default="", verbose_name="CA certificate"
            ),
        ),
        migrations.AddField(
            model_name="subscription",
            name="client_certificate",
            field=midaz_streaming.hub.encryption.EncryptedTextField(
                blank=True, db_default="", default=""
            ),
        ),
        migrations.AddField(
            model_name="subscription",
            name="client_key",
            field=midaz_streaming.hub.encryption.EncryptedTextField(
                blank=True, db_default="", default=""
            ),
        ),
        migrations.AddField(
            model_name="subscription",
            name="headers",
            field=midaz_streaming.hub.encryption.EncryptedJSONField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="subscription",
            name="name",
            field=models.CharField(
                blank=True, db_default="", default="", help_text="Shown in lists.", max_length=100
            ),
        ),
        migrations.AddField(
            model_name="subscription",
            name="role_arn",
            field=midaz_streaming.hub.encryption.EncryptedTextField(
                blank=True, db_default="", default="", verbose_name="role ARN"
            ),
        ),
        migrations.AddField(
            model_name="subscription",
            name="unverified_since",
            field=models.BigIntegerField(editable=False, null=True),
        ),
        migrations.AlterField(
            model_name="delivery",
            name="subscription",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.DB_CASCADE,
                related_name="deliveries",
                to="midaz_streaming_hub.subscription",
            ),
        ),
        migrations.AlterField(
            model_name="subscription",
            name="earlier_secrets",
            field=midaz_streaming.hub.encryption.EncryptedJSONField(editable=False, null=True),
        ),
        migrations.AlterField(
            model_name="subscription",
            name="endpoint",
            field=midaz_streaming.hub.encryption.EncryptedTextField(
                blank=True,
                help_text="A webhook's URL, or the name or ARN of a bus or a queue.",
                validators=[django.core.validators.MaxLengthValidator(2048)],
            ),
        ),
        migrations.AlterField(
            model_name="subscription",
            name="previous_secret",
            field=midaz_streaming.hub.encryption.EncryptedTextField(blank=True, editable=False),
        ),
        migrations.AlterField(
            model_name="subscription",
            name="secret",
            field=midaz_streaming.hub.encryption.EncryptedTextField(
                default=midaz_streaming.hub.sinks.signing.generate_secret, editable=False
            ),
        ),
        migrations.AlterField(
            model_name="subscription",
            name="sink",
            field=models.CharField(
                choices=midaz_streaming.hub.sinks.list_choices, default="webhook", max_length=16
            ),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(fields=["subscription", "due", "id"], name="midaz_delivery_queue"),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(
                fields=["ordering_key", "finished_at", "sort_order", "id"],
                name="midaz_delivery_order",
            ),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=midaz_streaming.models.base.PartialIndex(
                condition=models.Q(("finished_at__gt", 0)),
                fields=["finished_at"],
                name="midaz_delivery_finished",
            ),
        ),
        # After the new indexes, because MySQL needs one for the foreign key.
        migrations.RemoveIndex(
            model_name="delivery",
            name="midaz_delivery_due",
        ),
        migrations.RemoveIndex(
            model_name="delivery",
            name="midaz_delivery_created",
        ),
        migrations.CreateModel(
            name="Reversal",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("root_key", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ApiKey",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("tenant_id", models.CharField(max_length=256)),
                ("name", models.CharField(blank=True, max_length=100)),
                ("token_hash", models.CharField(editable=False, max_length=64, unique=True)),
                (
                    "token_suffix",
                    models.CharField(editable=False, max_length=4, verbose_name="token ends in"),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
            options={
                "verbose_name": "API key",
                "default_permissions": ("add", "delete", "view"),
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "delivery",
                        "number",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("number", models.IntegerField()),
                ("started_at", models.BigIntegerField()),
                ("duration_ms", models.IntegerField()),
                ("endpoint", midaz_streaming.hub.encryption.EncryptedTextField()),
                ("succeeded", models.BooleanField()),
                ("status", models.IntegerField(null=True)),
                ("result", models.TextField()),
                ("response", midaz_streaming.hub.encryption.EncryptedTextField()),
                (
                    "delivery",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.DB_CASCADE,
                        related_name="history",
                        to="midaz_streaming_hub.delivery",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="CatchUp",
            fields=[
                (
                    "subscription",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.DB_CASCADE,
                        primary_key=True,
                        related_name="catch_up",
                        serialize=False,
                        to="midaz_streaming_hub.subscription",
                    ),
                ),
                ("since", models.BigIntegerField()),
                ("due", models.BigIntegerField(db_index=True, null=True)),
                ("holder", models.BigIntegerField(null=True)),
                ("event_count", models.BigIntegerField(default=0)),
                ("last_error", models.TextField(default="")),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Feed",
            fields=[
                (
                    "subscription",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.DB_CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="midaz_streaming_hub.subscription",
                    ),
                ),
                ("last_position", models.BigIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="FeedEntry",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "feed",
                        "position",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("position", models.BigIntegerField()),
                (
                    "delivery",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.DB_CASCADE,
                        to="midaz_streaming_hub.delivery",
                    ),
                ),
                (
                    "feed",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.DB_CASCADE,
                        to="midaz_streaming_hub.feed",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="KnownTenant",
            fields=[
                ("id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("tenant_id", models.TextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="RateLimit",
            fields=[
                ("id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("window_end", models.BigIntegerField(default=0)),
                ("request_count", models.IntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
