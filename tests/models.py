"""Models that exist, with their tables, only during one test."""

from contextlib import contextmanager

from django.contrib.contenttypes.fields import GenericForeignKey
from django.contrib.contenttypes.models import ContentType
from django.db import connection, models
from django.test.utils import isolate_apps


class ModelFactory:
    """Defines models in an isolated registry. `create_tables()` then creates them all."""

    def __init__(self):
        self._defined_models = []
        self._created_models = []

    def define_model(self, name, *bases, meta=None, **fields):
        options = {"app_label": "bank", "db_table": f"temporary_{name.lower()}"} | (meta or {})
        attributes = {"__module__": __name__, "Meta": type("Meta", (), options), **fields}
        model = type(name, bases or (models.Model,), attributes)
        self._defined_models.append(model)
        return model

    def define_generic_model(self, name, object_id_field, **fields):
        return self.define_model(
            name,
            content_type=models.ForeignKey(ContentType, models.CASCADE, related_name="+"),
            object_id=object_id_field,
            target=GenericForeignKey(),
            **fields,
        )

    def create_tables(self):
        with connection.schema_editor() as editor:
            for model in self._defined_models:
                editor.create_model(model)
        self._created_models += self._defined_models
        self._defined_models = []

    def list_tables(self):
        through_models = [
            field.remote_field.through
            for model in self._created_models
            for field in model._meta.local_many_to_many
        ]
        return list({model._meta.db_table for model in self._created_models + through_models})

    def drop_tables(self):
        suffix = " CASCADE" if connection.vendor == "postgresql" else ""
        with connection.constraint_checks_disabled(), connection.cursor() as cursor:
            for table in self.list_tables():
                cursor.execute(f"DROP TABLE IF EXISTS {table}{suffix}")


@contextmanager
def open_model_factory():
    factory = ModelFactory()
    ContentType.objects.clear_cache()  # The alias "default" names several databases in turn.
    with isolate_apps("tests.apps.bank"):
        try:
            yield factory
        finally:
            factory.drop_tables()
            ContentType.objects.clear_cache()
