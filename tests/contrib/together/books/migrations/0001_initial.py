import uuid

import django.db.models.deletion
import enumfields.fields
import pgtrigger.compiler
import pgtrigger.migrations
import simple_history.models
from django.conf import settings
from django.db import migrations, models

import tests.contrib.together.books.models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("contenttypes", "0002_remove_content_type_name"),
        ("pghistory", "0007_auto_20250421_0444"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Poly",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("status", models.CharField(default="PENDING", max_length=10)),
                ("amount", models.IntegerField(default=0)),
                ("asset_code", models.CharField(default="BRL", max_length=3)),
                (
                    "parent_transaction",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, to="books.poly"
                    ),
                ),
                (
                    "polymorphic_ctype",
                    models.ForeignKey(
                        editable=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="polymorphic_%(app_label)s.%(class)s_set+",
                        to="contenttypes.contenttype",
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Enumerated",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "status",
                    enumfields.fields.EnumField(
                        default="open",
                        enum=tests.contrib.together.books.models.Stage,
                        max_length=10,
                    ),
                ),
                (
                    "asset_code",
                    enumfields.fields.EnumField(
                        default="BRL",
                        enum=tests.contrib.together.books.models.Asset,
                        max_length=10,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Audited",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("status", models.CharField(default="PENDING", max_length=10)),
                ("amount", models.IntegerField(default=0)),
                ("asset_code", models.CharField(default="BRL", max_length=3)),
                (
                    "parent_transaction",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, to="books.audited"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Card",
            fields=[
                (
                    "poly_ptr",
                    models.OneToOneField(
                        auto_created=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        parent_link=True,
                        primary_key=True,
                        serialize=False,
                        to="books.poly",
                    ),
                ),
                ("brand", models.CharField(default="visa", max_length=10)),
            ],
            options={
                "abstract": False,
            },
            bases=("books.poly",),
        ),
        migrations.CreateModel(
            name="Historied",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("status", models.CharField(default="PENDING", max_length=10)),
                ("amount", models.IntegerField(default=0)),
                ("asset_code", models.CharField(default="BRL", max_length=3)),
                (
                    "parent_transaction",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, to="books.historied"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="HistoricalHistoried",
            fields=[
                ("id", models.UUIDField(db_index=True, default=uuid.uuid4)),
                ("status", models.CharField(default="PENDING", max_length=10)),
                ("amount", models.IntegerField(default=0)),
                ("asset_code", models.CharField(default="BRL", max_length=3)),
                ("history_id", models.AutoField(primary_key=True, serialize=False)),
                ("history_date", models.DateTimeField(db_index=True)),
                ("history_change_reason", models.CharField(max_length=100, null=True)),
                (
                    "history_type",
                    models.CharField(
                        choices=[("+", "Created"), ("~", "Changed"), ("-", "Deleted")], max_length=1
                    ),
                ),
                (
                    "history_user",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "parent_transaction",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="books.historied",
                    ),
                ),
            ],
            options={
                "verbose_name": "historical historied",
                "verbose_name_plural": "historical historieds",
                "ordering": ("-history_date", "-history_id"),
                "get_latest_by": ("history_date", "history_id"),
            },
            bases=(simple_history.models.HistoricalChanges, models.Model),
        ),
        migrations.CreateModel(
            name="Safe",
            fields=[
                ("deleted", models.DateTimeField(db_index=True, editable=False, null=True)),
                ("deleted_by_cascade", models.BooleanField(default=False, editable=False)),
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("status", models.CharField(default="PENDING", max_length=10)),
                ("amount", models.IntegerField(default=0)),
                ("asset_code", models.CharField(default="BRL", max_length=3)),
                (
                    "parent_transaction",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, to="books.safe"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Triggered",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("status", models.CharField(default="PENDING", max_length=10)),
                ("amount", models.IntegerField(default=0)),
                ("asset_code", models.CharField(default="BRL", max_length=3)),
                (
                    "parent_transaction",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, to="books.triggered"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="TriggeredEvent",
            fields=[
                ("pgh_id", models.AutoField(primary_key=True, serialize=False)),
                ("pgh_created_at", models.DateTimeField(auto_now_add=True)),
                ("pgh_label", models.TextField(help_text="The event label.")),
                ("id", models.UUIDField(default=uuid.uuid4, serialize=False)),
                ("status", models.CharField(default="PENDING", max_length=10)),
                ("amount", models.IntegerField(default=0)),
                ("asset_code", models.CharField(default="BRL", max_length=3)),
                (
                    "parent_transaction",
                    models.ForeignKey(
                        db_constraint=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        related_query_name="+",
                        to="books.triggered",
                    ),
                ),
                (
                    "pgh_context",
                    models.ForeignKey(
                        db_constraint=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="pghistory.context",
                    ),
                ),
                (
                    "pgh_obj",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="events",
                        to="books.triggered",
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Versioned",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("status", models.CharField(default="PENDING", max_length=10)),
                ("amount", models.IntegerField(default=0)),
                ("asset_code", models.CharField(default="BRL", max_length=3)),
                (
                    "parent_transaction",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, to="books.versioned"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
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
                ("deleted", models.DateTimeField(db_index=True, editable=False, null=True)),
                ("deleted_by_cascade", models.BooleanField(default=False, editable=False)),
                ("amount", models.IntegerField()),
                (
                    "audited",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="operations",
                        to="books.audited",
                    ),
                ),
                (
                    "historied",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="operations",
                        to="books.historied",
                    ),
                ),
                (
                    "poly",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="operations",
                        to="books.poly",
                    ),
                ),
                (
                    "safe",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="operations",
                        to="books.safe",
                    ),
                ),
                (
                    "triggered",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="operations",
                        to="books.triggered",
                    ),
                ),
                (
                    "versioned",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="operations",
                        to="books.versioned",
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        pgtrigger.migrations.AddTrigger(
            model_name="triggered",
            trigger=pgtrigger.compiler.Trigger(
                name="final",
                sql=pgtrigger.compiler.UpsertTriggerSql(
                    condition="WHEN (OLD.\"status\" = 'APPROVED')",
                    func="RAISE EXCEPTION 'pgtrigger: Cannot update rows from % table', TG_TABLE_NAME;",
                    hash="aabf5bc3ff54790c38f918c2598b3162b01844f6",
                    operation="UPDATE",
                    pgid="pgtrigger_final_b7948",
                    table="books_triggered",
                    when="BEFORE",
                ),
            ),
        ),
        pgtrigger.migrations.AddTrigger(
            model_name="triggered",
            trigger=pgtrigger.compiler.Trigger(
                name="insert_insert",
                sql=pgtrigger.compiler.UpsertTriggerSql(
                    func='INSERT INTO "books_triggeredevent" ("amount", "asset_code", "id", "parent_transaction_id", "pgh_context_id", "pgh_created_at", "pgh_label", "pgh_obj_id", "status") VALUES (NEW."amount", NEW."asset_code", NEW."id", NEW."parent_transaction_id", _pgh_attach_context(), NOW(), \'insert\', NEW."id", NEW."status"); RETURN NULL;',
                    hash="17df84237bc4f82dd4cfd031c325a44f372c165f",
                    operation="INSERT",
                    pgid="pgtrigger_insert_insert_e422a",
                    table="books_triggered",
                    when="AFTER",
                ),
            ),
        ),
        pgtrigger.migrations.AddTrigger(
            model_name="triggered",
            trigger=pgtrigger.compiler.Trigger(
                name="update_update",
                sql=pgtrigger.compiler.UpsertTriggerSql(
                    condition="WHEN (OLD.* IS DISTINCT FROM NEW.*)",
                    func='INSERT INTO "books_triggeredevent" ("amount", "asset_code", "id", "parent_transaction_id", "pgh_context_id", "pgh_created_at", "pgh_label", "pgh_obj_id", "status") VALUES (NEW."amount", NEW."asset_code", NEW."id", NEW."parent_transaction_id", _pgh_attach_context(), NOW(), \'update\', NEW."id", NEW."status"); RETURN NULL;',
                    hash="f9d20101310664afb74b5fb49c5f37f35da798d6",
                    operation="UPDATE",
                    pgid="pgtrigger_update_update_0cfbe",
                    table="books_triggered",
                    when="AFTER",
                ),
            ),
        ),
    ]
