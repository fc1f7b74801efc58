from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("midaz_streaming", "0003_event_log"),
    ]

    operations = [
        migrations.CreateModel(
            name="DeadLetterEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("fingerprint", models.UUIDField(unique=True)),
                ("partition", models.IntegerField()),
                ("offset", models.BigIntegerField()),
                ("is_imported", models.BooleanField()),
                ("group", models.TextField()),
                ("cause", models.TextField()),
                ("first_failed_at", models.BigIntegerField()),
                ("details", models.JSONField()),
                ("event_id", models.TextField()),
                ("event_key", models.TextField()),
                ("subject", models.TextField()),
                ("tenant_id", models.TextField(verbose_name="tenant")),
                ("inbox_id", models.UUIDField(null=True)),
                ("entity", models.BigIntegerField(null=True)),
                ("sequence", models.BigIntegerField(null=True)),
                ("record", models.BinaryField()),
                (
                    "resolution",
                    models.CharField(
                        choices=[
                            ("unresolved", "Unresolved"),
                            ("handled", "Handled"),
                            ("discarded", "Discarded"),
                        ],
                        default="unresolved",
                        max_length=16,
                    ),
                ),
                ("resolved_by", models.TextField(default="")),
                ("resolved_at", models.BigIntegerField(null=True)),
                ("is_purged", models.BooleanField(default=False)),
            ],
            options={
                "verbose_name": "dead letter",
                "permissions": (
                    ("replay_deadletterevent", "Can replay dead letters"),
                    ("discard_deadletterevent", "Can discard dead letters"),
                    ("purge_deadletterevent", "Can purge the payloads of dead letters"),
                ),
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="InboxSnapshot",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("group", models.TextField()),
                ("source", models.TextField()),
                ("snapshot_id", models.TextField()),
                ("created", models.BigIntegerField()),
                ("loaded_count", models.BigIntegerField(default=0)),
                ("is_complete", models.BooleanField(default=False)),
                ("max_sequence", models.BigIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="inboxmark",
            name="entity",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="inboxmark",
            name="sequence",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="inboxmark",
            name="record_partition",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="inboxmark",
            name="record_offset",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddIndex(
            model_name="inboxmark",
            index=models.Index(fields=["entity", "sequence"], name="midaz_inbox_entity"),
        ),
    ]
