"""Random models, and random programs of ORM calls on them, for the differential test.

A `Document` is tracked. It has an owner, and a list of items through one kind of relation.
"""

from uuid import UUID

from django.contrib.contenttypes.fields import GenericRelation
from django.db import connection, models, transaction
from django.db.models import Count, Exists, F, OuterRef, Q, Subquery, Value
from django.db.models.functions import Abs, Concat

KEY_TYPES = ("integer", "text", "uuid")
INHERITANCES = ("none", "tracked_child", "untracked_child", "two_parents")
RELATIONS = ("foreign_key", "generic", "many_to_many", "through", "database_rule", "to_field")
ROW_NUMBERS = range(1, 7)


class Schema:
    """The models of one seed. Consecutive seeds cover each choice, and then their combinations."""

    def __init__(self, factory, seed, random):
        self.relation = RELATIONS[seed % len(RELATIONS)]
        self.inheritance = INHERITANCES[seed % len(INHERITANCES)]
        self.key_type = KEY_TYPES[(seed + seed // len(RELATIONS)) % len(KEY_TYPES)]
        self.maps_code_as_id = seed % 5 == 1
        self.has_unique_rank = random.random() < 0.5
        owner_rules = [models.CASCADE, models.SET_NULL, models.SET_DEFAULT]
        if self.relation == "database_rule":  # Django refuses to mix the two kinds of rule.
            self.inheritance, owner_rules = "none", [models.DB_CASCADE, models.DB_SET_NULL]
        self.owner_rule = random.choice(owner_rules)
        self.owner = factory.define_model("Owner", active=models.BooleanField())
        self._create_document(factory)
        self._create_items(factory)
        factory.create_tables()

    def __repr__(self):
        return repr({name: value for name, value in vars(self).items() if type(value) is not type})

    def _create_document(self, factory):
        key_field = {
            "integer": models.IntegerField(primary_key=True),
            "text": models.CharField(primary_key=True, max_length=20),
            "uuid": models.UUIDField(primary_key=True),
        }[self.key_type]
        fields = {
            "key": key_field,
            "code": models.CharField(max_length=20, unique=True),
            "total": models.IntegerField(default=0),
            "rank": models.IntegerField(unique=self.has_unique_rank),
            "remark": models.IntegerField(default=0),
            "owner": models.ForeignKey(self.owner, self.owner_rule, null=True, default=None),
        }
        label = {"label": models.IntegerField(default=0)}
        if self.inheritance == "tracked_child":
            self.base = factory.define_model("Base", **fields)
            self.document = self.subclass = factory.define_model("Document", self.base, **label)
            return
        self.base = self.document = self.subclass = factory.define_model(
            "Document", **fields, **label
        )
        if self.inheritance == "untracked_child":
            self.subclass = factory.define_model("Draft", self.document)
        elif self.inheritance == "two_parents":  # Its primary key is not the document's.
            left = factory.define_model("Left", left_id=models.IntegerField(primary_key=True))
            self.subclass = factory.define_model("Both", left, self.document)

    def _create_items(self, factory):
        fields = {
            "amount": models.IntegerField(default=0),
            "remark": models.IntegerField(default=0),
        }
        self.through = None
        if self.relation == "generic":
            self.item = factory.define_generic_model(
                "Item",
                models.CharField(max_length=40) if self.key_type == "text" else self._copy_key(),
                **fields,
            )
            self.document.add_to_class("items", GenericRelation(self.item))
        elif self.relation in ("many_to_many", "through"):
            through = "bank.Link" if self.relation == "through" else None
            relation = models.ManyToManyField(self.document, through=through, related_name="items")
            self.item = factory.define_model("Item", documents=relation, **fields)
            if through:
                factory.define_model(
                    "Link",
                    item=models.ForeignKey(self.item, models.CASCADE),
                    document=models.ForeignKey(self.document, models.CASCADE),
                )
            self.through = self.item.documents.through
        else:
            uses_code = self.relation == "to_field" and self.inheritance != "tracked_child"
            document = models.ForeignKey(
                self.document,
                models.DB_CASCADE if self.relation == "database_rule" else models.CASCADE,
                null=True,
                related_name="items",
                to_field="code" if uses_code else None,
            )
            self.item = factory.define_model("Item", document=document, **fields)

    def _copy_key(self):
        return models.UUIDField() if self.key_type == "uuid" else models.IntegerField()

    def track_models(self, track):
        fields = {name: name for name in ("total", "rank", "label", "owner", "items")}
        fields |= {"items.id": "pk", "items.amount": "amount"}
        track(self.document, "document", fields=fields | {"id": self.get_id_name()})
        track(self.item, "item", fields={"amount": "amount"})

    def get_id_name(self):
        return "code" if self.maps_code_as_id else "pk"

    def build_key(self, number):
        return {"integer": number, "text": f"k {number}", "uuid": UUID(int=number, version=4)}[
            self.key_type
        ]

    def read_expected_payloads(self):
        """Return what a consumer must hold, by resource and subject."""
        payloads = {}
        for row in self.document.objects.all():
            row_id = str(getattr(row, self.get_id_name()))
            items = row.items.order_by("pk")
            payloads["document", row_id] = {
                "id": row_id,
                "total": row.total,
                "rank": row.rank,
                "label": row.label,
                "owner": row.owner_id and str(row.owner_id),
                "items": [{"id": str(item.pk), "amount": item.amount} for item in items],
            }
        for item in self.item.objects.all():
            payloads["item", str(item.pk)] = {"id": str(item.pk), "amount": item.amount}
        return payloads

    def read_tables(self):
        tables = [
            list(model.objects.order_by("pk").values_list())
            for model in (self.owner, self.base, self.document, self.subclass, self.item)
        ]
        if self.through:
            tables.append(sorted(self.through.objects.values_list("item", "document")))
        return tables


class Program:
    """Draws ORM calls from `random` and runs them. Its draws never depend on their results."""

    def __init__(self, schema, random):
        self.schema = schema
        self.random = random
        self.trace = []

    def run(self, step_count):
        schema = self.schema
        for number in (1, 2, 3):
            schema.owner.objects.create(pk=number, active=number != 2)
        with transaction.atomic():
            for number in ROW_NUMBERS[:4]:
                self.create_document(number)
                self.create_item(number)
        for _ in range(step_count):
            try:
                if self.random.random() < 0.35:
                    self.run_block()
                else:
                    self.run_call()
            except Exception as error:
                self.trace.append(type(error).__name__)
        return [*self.trace, schema.read_tables()]

    def run_block(self):
        with transaction.atomic():
            for _ in range(self.random.randint(2, 4)):
                if self.random.random() < 0.15:
                    self.run_block()
                else:
                    self.run_call()
            transaction.set_rollback(self.random.random() < 0.15)

    def run_call(self):
        name = self.random.choice([name for name in vars(Program) if name.startswith("call_")])
        self.trace.append(name)
        result = getattr(self, name)()
        self.trace.append(result if isinstance(result, int | tuple) else None)

    def choose_number(self):
        return self.random.choice(ROW_NUMBERS)

    def choose_model(self):
        schema = self.schema
        return self.random.choice([schema.base, schema.document, schema.subclass])

    def build_document(self, number, model):
        values = {
            "key": self.schema.build_key(number),
            "code": f"c{number}",
            "rank": number,
            "total": self.random.randint(0, 2),
            "owner_id": self.random.choice([1, 2, 3, None]),
        }
        if self.schema.inheritance == "two_parents" and model is self.schema.subclass:
            values["left_id"] = 7 - number
        return model(**values)

    def get_document(self):
        return self.schema.document.objects.get(key=self.schema.build_key(self.choose_number()))

    def create_document(self, number):
        model = self.random.choice([self.schema.document, self.schema.subclass])
        self.build_document(number, model).save()

    def create_item(self, number):
        document = self.schema.document.objects.order_by("rank")[self.random.randint(0, number - 1)]
        document.items.create(pk=number, amount=number)

    def choose_documents(self):
        model, number = self.choose_model(), self.choose_number()
        rows, key = model.objects, self.schema.build_key(number)
        active_owners = self.schema.owner.objects.filter(pk=OuterRef("owner"), active=True)
        querysets = [
            rows.all(),
            rows.none(),
            rows.filter(key=key),
            rows.filter(rank__gte=number),
            rows.filter(Q(total=1) | Q(owner=None)),
            rows.filter(total=0) | rows.filter(rank=number),
            rows.exclude(key=key).order_by("-rank"),
            rows.filter(owner__active=True, rank__lte=number),
            rows.filter(Exists(active_owners)),
            rows.filter(owner__in=self.schema.owner.objects.filter(active=False)),
            rows.annotate(distance=Abs(F("rank") - number)).filter(distance__lte=1),
            rows.filter(owner__active=True, pk__in=rows.filter(total__gt=0).values("pk")),
        ]
        if model is self.schema.document:
            querysets += [
                rows.filter(items__amount__gte=number).distinct(),
                rows.annotate(item_count=Count("items")).filter(item_count=0),
                rows.exclude(items__amount=number),
            ]
        return querysets[self.random.randrange(100) % len(querysets)]

    def choose_items(self):
        number, rows = self.choose_number(), self.schema.item.objects
        return self.random.choice(
            [rows.filter(pk=number), rows.filter(amount__gte=number), rows.exclude(pk=number)]
        )

    def call_save_new_instance(self):
        self.build_document(self.choose_number(), self.choose_model()).save()

    def call_save_loaded_instance(self):
        name = self.random.choice(["total", "label", "remark"])
        update_fields = self.random.choice([None, [name], ["remark"]])
        document = self.get_document()
        setattr(document, name, F(name) + 1)
        document.save(update_fields=update_fields)

    def call_update(self):
        owners = self.schema.owner.objects.filter(pk=OuterRef("rank"))
        values = [
            {"total": F("total") + 1},
            {"total": 1, "label": 1},
            {"remark": 1},
            {"owner": Subquery(owners.values("pk"))},
        ]
        return self.choose_documents().update(**self.random.choice(values))

    def call_update_in_order(self):
        """Only MySQL applies the order. Elsewhere the result depends on the query plan."""
        rows = self.schema.base.objects.filter(rank__gte=self.choose_number()).order_by("-rank")
        return rows.update(rank=F("rank") + (1 if connection.vendor == "mysql" else 100))

    def call_change_key(self):
        schema = self.schema
        rows = schema.base.objects.filter(rank__gte=self.choose_number())
        new_key = schema.build_key(self.choose_number())
        if schema.key_type == "integer":
            new_key = self.random.choice([new_key, F("key") + 100])
        elif schema.key_type == "text":
            new_key = self.random.choice([new_key, Concat("key", Value("+"))])
        return rows.update(key=new_key, total=self.random.choice([F("total"), 5]))

    def call_change_code(self):
        return self.choose_documents().update(code=Concat("code", Value("+")))

    def call_bulk_update(self):
        documents = list(self.choose_documents().model.objects.order_by("pk")[:3])
        for document in documents:
            document.total += 1
        model = type(documents[0]) if documents else self.schema.base
        return model.objects.bulk_update(documents, ["total"], batch_size=2)

    def call_bulk_create(self):
        base = self.schema.base
        documents = [self.build_document(n, base) for n in self.random.sample(ROW_NUMBERS, 3)]
        upsert = {"update_conflicts": True, "update_fields": ["total"]}
        if connection.features.supports_update_conflicts_with_target:
            upsert["unique_fields"] = [self.random.choice(["key", "code"])]
        options = self.random.choice([{}, {"ignore_conflicts": True}, upsert])
        base.objects.bulk_create(documents, batch_size=self.random.choice([2, None]), **options)

    def call_delete_queryset(self):
        return self.choose_documents().filter(rank__gte=self.choose_number()).delete()

    def call_delete_instance(self):
        return self.get_document().delete()

    def call_delete_owner(self):
        return self.schema.owner.objects.filter(pk=self.choose_number()).delete()

    def call_create_item(self):
        number = self.choose_number()
        self.get_document().items.create(pk=number + 4, amount=number)

    def call_save_item(self):
        name = self.random.choice(["amount", "remark"])
        item = self.schema.item.objects.get(pk=self.choose_number())
        setattr(item, name, 9)
        item.save()

    def call_update_items(self):
        return self.choose_items().update(amount=F("amount") + self.random.randint(0, 1))

    def call_delete_items(self):
        return self.choose_items().filter(pk__gte=self.choose_number()).delete()

    def call_relink_items(self):
        method, items = self.random.choice(["add", "remove", "set"]), self.choose_items()
        manager, items = self.get_document().items, list(items.order_by("pk"))
        manager.set(items) if method == "set" else getattr(manager, method)(*items)

    def call_relink_from_item(self):
        number, clears = self.choose_number(), self.random.random() < 0.3
        document = self.get_document()
        item = self.schema.item.objects.get(pk=number)
        if self.schema.through:
            item.documents.clear() if clears else item.documents.add(document)
        else:
            setattr(item, "target" if self.schema.relation == "generic" else "document", document)
            item.save()
