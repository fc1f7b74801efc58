"""The shared SQL helpers, on every database."""

import random

import pytest
from django.db import connection, models
from django.test.utils import isolate_apps

from midaz_streaming.db.sql import build_in_condition, execute_sql, insert_and_get_ids, insert_rows
from tests.integration.outbox.support import on_each_database

COLUMNS = {"text": "text", "data": "bytea", "offset": "bigint"}
TEXTS = ["", "None", "NULL", "a,b", "'\"\\", "%s", "{}", "é\N{MONEY BAG}"]


@pytest.fixture
def model(database):
    with isolate_apps("tests.apps.shop"):

        class Sample(models.Model):  # noqa: DJ008
            text = models.TextField()
            data = models.BinaryField()
            offset = models.BigIntegerField(null=True)

            class Meta:
                app_label = "shop"

        with connection.schema_editor() as editor:
            editor.create_model(Sample)
        yield Sample
        with connection.schema_editor() as editor:
            editor.delete_model(Sample)


def read_rows(model):
    rows = model.objects.order_by("id").values_list(*COLUMNS)
    return [(text, bytes(data), offset) for text, data, offset in rows]


@on_each_database
def test_inserted_rows_read_back_unchanged_at_any_size(model):
    table = model._meta.db_table
    generator, expected_rows = random.Random(1), []
    for row_count in (1, 20, 21, 200):
        for extra_text, extra_data in [
            ("", b""),
            ("\x1f", b""),
            ("", b"\x1f"),
            ("", b"\0\xff"),
            ("", b"\xff"),
            ("", "é\N{MONEY BAG}".encode()),
        ]:
            rows = [
                (
                    generator.choice([*TEXTS, extra_text]),
                    generator.choice([b"", b"None", b"\\x00", extra_data]),
                    generator.choice([None, 0, -(2**63)]),
                )
                for _ in range(row_count)
            ]
            for is_unicode in (False, True):
                assert (
                    insert_rows(connection, table, COLUMNS, rows, is_unicode=is_unicode)
                    == row_count
                )
                expected_rows += rows
    assert read_rows(model) == expected_rows


@on_each_database
def test_values_shared_by_all_rows_read_back_unchanged(model):
    expected_rows = []
    for row in [("", b"", None), ("'%s\x1f", b"\0\xff", -(2**63)), ("None", b"None", 0)]:
        assert insert_rows(connection, model._meta.db_table, COLUMNS, [row] * 30) == 30
        expected_rows += [row] * 30
    assert read_rows(model) == expected_rows


@on_each_database
def test_generated_ids_match_rows_and_in_condition_finds_them(model):
    table = model._meta.db_table
    rows = [(text, b"", None) for text in TEXTS * 4]
    ids = insert_and_get_ids(connection, table, COLUMNS, rows)
    assert [model.objects.get(id=row_id).text for row_id in ids] == TEXTS * 4
    cases = [("id", [], 0), ("id", ids[:3], 3), ("text", ["NULL", ""], 8), ("text", TEXTS, 32)]
    for column, values, expected_count in cases:
        condition, params = build_in_condition(connection, values)
        select = f"SELECT COUNT(*) FROM {table} WHERE {column} {condition}"
        assert execute_sql(connection, select, params) == [(expected_count,)]
