from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("midaz_streaming", "0001_initial"),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="outboxevent",
            name="midaz_outbox_due",
        ),
        migrations.AddField(
            model_name="outboxevent",
            name="model_label",
            field=models.CharField(db_default="", max_length=255),
        ),
        migrations.AddField(
            model_name="outboxevent",
            name="schema_name",
            field=models.CharField(db_default="", max_length=63),
        ),
        migrations.AlterField(
            model_name="outboxevent",
            name="reason",
            field=models.CharField(
                choices=[
                    ("tenant", "Empty or illegal tenant"),
                    ("hook", "Payload hook failed"),
                    ("too_large", "Payload over 1 MiB"),
                    ("payload", "A stored value doesn't fit the payload"),
                    ("unreadable", "The changed row could not be read"),
                    ("refused", "Refused by the broker"),
                ],
                db_default="",
                max_length=16,
            ),
        ),
        migrations.AddIndex(
            model_name="outboxevent",
            index=models.Index(fields=["topic", "due", "id"], name="midaz_outbox_sweep"),
        ),
        # Last, because relays take this table as the sign that the migration is applied.
        migrations.CreateModel(
            name="Lease",
            fields=[
                ("name", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("holder", models.CharField(max_length=255)),
                ("expires", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
