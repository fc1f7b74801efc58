import datetime
import uuid

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Transfer",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("reference", models.CharField(default=uuid.uuid4, max_length=40, unique=True)),
                ("tenant", models.CharField(default="", max_length=20)),
                ("status", models.CharField(default="PENDING", max_length=10)),
                ("amount", models.IntegerField(default=0)),
                ("asset_code", models.CharField(default="BRL", max_length=3)),
                ("description", models.CharField(default="", max_length=40)),
                (
                    "created_at",
                    models.DateTimeField(
                        default=datetime.datetime(2020, 1, 1, 0, 0, tzinfo=datetime.UTC)
                    ),
                ),
                (
                    "parent_transaction",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, to="bank.transfer"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Share",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "transfer_id",
                        "number",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("number", models.IntegerField()),
                ("amount", models.IntegerField()),
                (
                    "transfer",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="shares",
                        to="bank.transfer",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Leg",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("amount", models.IntegerField()),
                (
                    "transfer",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="operations",
                        to="bank.transfer",
                    ),
                ),
            ],
        ),
    ]
