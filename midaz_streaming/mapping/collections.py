"""Lists in a payload: the related rows that they show, and the tables whose writes change them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from django.core.exceptions import FieldDoesNotExist
from django.db.models import F, Model, Q, QuerySet

from midaz_streaming.mapping.columns import Column, list_field_names
from midaz_streaming.mapping.serializers import AnyField
from midaz_streaming.orm.expressions import analyze_expression


class RelatedCollection(NamedTuple):
    """A list in the payload, read from another table."""

    #: A reverse foreign key, a many-to-many relation or a `GenericRelation` of the tracked model.
    relation: Any
    #: The related rows of every owner, filtered and in the list's order.
    queryset: QuerySet[Any]
    #: The lookup from one of those rows to the tracked row's primary key.
    owner_key_lookup: str
    #: For a generic relation, the field that holds that key, possibly as text.
    object_id_field: AnyField | None
    columns: dict[str, Column]


@dataclass(frozen=True, eq=False)
class CollectionSource:
    """One table whose writes can change a list."""

    model: type[Model]
    #: The table's columns that the list shows or is ordered by.
    fields: tuple[AnyField, ...]
    #: The foreign key to the tracked row, or a generic relation's (object id, content type).
    #: It is empty for a table that has neither, such as the target of a many-to-many relation.
    link_fields: tuple[AnyField, ...]
    #: The lookup from the tracked model to this table's primary key.
    owner_lookup: str
    #: For a through model, its foreign key to the listed row.
    item_field: AnyField | None = None
    #: For a generic relation, the model whose content type the listed rows have.
    content_type_model: type[Model] | None = None

    @cached_property
    def watched(self) -> frozenset[str] | None:
        """The names by which a write can change the list. `None` means any."""
        item_fields = [self.item_field] if self.item_field else []
        return list_field_names([*self.fields, *self.link_fields, *item_fields])


def find_to_many_relation(model: type[Model], source: object) -> Any:
    """Return the relation to many rows that the lookup `source` starts with, or `None`."""
    if not isinstance(source, str):
        return None
    name = source.strip().partition("__")[0]
    by_accessor = {related.get_accessor_name(): related for related in model._meta.related_objects}
    try:
        relation: Any = by_accessor.get(name) or model._meta.get_field(name)
    except FieldDoesNotExist:
        return None
    is_to_many = relation.one_to_many or relation.many_to_many
    return relation if is_to_many and relation.remote_field else None


def build_collection(
    owner: type[Model], relation: Any, columns: dict[str, Column], condition: Q | None = None
) -> RelatedCollection:
    """`columns` are resolved against the related model, and `condition` filters its rows."""
    model = relation.related_model
    ordering = model._meta.ordering
    if not ordering and "createdAt" in columns:
        ordering = [columns["createdAt"].expression]
    queryset: QuerySet[Any] = QuerySet(model).filter(condition or Q()).order_by(*ordering, "pk")
    if not _is_generic(relation):
        return RelatedCollection(
            relation, queryset, f"{relation.remote_field.name}__pk", None, columns
        )
    # Every GenericRelation has the reverse name "+", so a lookup by it can reach another model.
    content_type = relation.content_type_field_name
    queryset = queryset.filter(
        **{
            f"{content_type}__app_label": owner._meta.app_label,
            f"{content_type}__model": owner._meta.model_name,
        }
    )
    object_id_field = model._meta.get_field(relation.object_id_field_name)
    return RelatedCollection(relation, queryset, object_id_field.name, object_id_field, columns)


def list_collection_sources(
    owner: type[Model], collection: RelatedCollection
) -> Iterator[CollectionSource]:
    relation, model = collection.relation, collection.queryset.model
    owner_lookup = f"{relation.name}__pk"
    link_fields: tuple[AnyField, ...] = ()
    if relation.many_to_many:
        yield _build_through_source(relation, owner_lookup)
    elif collection.object_id_field is not None:
        content_type_field = model._meta.get_field(relation.content_type_field_name)
        link_fields = (collection.object_id_field, content_type_field)
    else:
        link_fields = (relation.field,)

    # With multi-table inheritance, a column can be written through the model that declares it.
    fields_by_model: dict[type[Model], list[AnyField]] = {}
    link_model = _get_table_model(link_fields[0]) if link_fields else None
    if link_model is not None:
        fields_by_model = {link_model: [], model: []}
    for field in sorted(_collect_compared_fields(collection)):
        fields_by_model.setdefault(_get_table_model(field), []).append(field)
    for table_model, fields in fields_by_model.items():
        yield CollectionSource(
            table_model,
            tuple(fields),
            link_fields if table_model is link_model else (),
            owner_lookup,
            content_type_model=owner if _is_generic(relation) else None,
        )


def _build_through_source(relation: Any, owner_lookup: str) -> CollectionSource:
    field = relation.field if relation.auto_created else relation
    through = field.remote_field.through._meta.concrete_model
    owner_field = through._meta.get_field(field.m2m_field_name())
    item_field = through._meta.get_field(field.m2m_reverse_field_name())
    if relation.auto_created:  # The tracked model is the field's target.
        owner_field, item_field = item_field, owner_field
    return CollectionSource(through, (), (owner_field,), owner_lookup, item_field)


def _collect_compared_fields(collection: RelatedCollection) -> set[AnyField]:
    model = collection.queryset.model
    fields = {field for column in collection.columns.values() for field in column.source_fields}
    for term in model._meta.ordering:
        if term != "?":
            expression = F(term.removeprefix("-")) if isinstance(term, str) else term
            fields |= analyze_expression(model, expression).source_fields
    # A primary key matters too, but a change of it is a new row.
    return {field for field in fields if not field.primary_key}


def _get_table_model(field: AnyField) -> type[Model]:
    return field.model._meta.concrete_model or field.model


def _is_generic(relation: Any) -> bool:
    # Importing GenericRelation would need django.contrib.contenttypes to be installed.
    return hasattr(relation, "object_id_field_name")
