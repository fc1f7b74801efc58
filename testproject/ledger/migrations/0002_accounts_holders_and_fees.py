import uuid

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ledger", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Holder",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=uuid.uuid4, editable=False, primary_key=True, serialize=False
                    ),
                ),
                (
                    "organization_id",
                    models.UUIDField(default=uuid.UUID("01a10c5e-7b20-7000-8000-000000000002")),
                ),
                ("type", models.CharField(default="NATURAL_PERSON", max_length=20)),
                ("name", models.CharField(max_length=100)),
                ("crm_id", models.CharField(blank=True, max_length=50)),
                ("archived", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
            ],
        ),
        migrations.CreateModel(
            name="Fee",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=uuid.uuid4, editable=False, primary_key=True, serialize=False
                    ),
                ),
                (
                    "organization_id",
                    models.UUIDField(default=uuid.UUID("01a10c5e-7b20-7000-8000-000000000002")),
                ),
                (
                    "ledger_id",
                    models.UUIDField(default=uuid.UUID("01a10c5e-7b20-7000-8000-000000000003")),
                ),
                ("asset_code", models.CharField(default="BRL", max_length=10)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                (
                    "fee_package_id",
                    models.UUIDField(default=uuid.UUID("01a10c5e-7b20-7000-8000-000000000004")),
                ),
                ("amount", models.DecimalField(decimal_places=8, max_digits=30)),
                (
                    "transaction",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="fees",
                        to="ledger.transaction",
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Account",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=uuid.uuid4, editable=False, primary_key=True, serialize=False
                    ),
                ),
                (
                    "organization_id",
                    models.UUIDField(default=uuid.UUID("01a10c5e-7b20-7000-8000-000000000002")),
                ),
                (
                    "ledger_id",
                    models.UUIDField(default=uuid.UUID("01a10c5e-7b20-7000-8000-000000000003")),
                ),
                ("asset_code", models.CharField(default="BRL", max_length=10)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                ("name", models.CharField(max_length=100)),
                ("alias", models.CharField(blank=True, max_length=100)),
                ("type", models.CharField(default="deposit", max_length=20)),
                ("status", models.CharField(default="ACTIVE", max_length=20)),
                ("blocked", models.BooleanField(default=False)),
                (
                    "holder",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="ledger.holder",
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
    ]
