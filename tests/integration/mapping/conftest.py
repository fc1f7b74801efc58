import json

import pytest

import midaz_streaming
from midaz_streaming import startup
from midaz_streaming.contract.catalog import catalog
from midaz_streaming.mapping.declarations import declarations
from midaz_streaming.mapping.registry import get_mappings
from midaz_streaming.mapping.serializers import registered_serializers
from tests.apps.shop.models import Invoice
from tests.models import open_model_factory
from tests.support import run_command


@pytest.fixture
def track():
    """`track()`, which replaces the test project's declarations until the test ends."""
    original_declarations, original_catalog = list(declarations), dict(catalog)
    declarations.clear()
    startup.reconfigure()
    yield midaz_streaming.track
    declarations[:] = original_declarations
    catalog.clear()
    catalog.update(original_catalog)
    registered_serializers.clear()
    startup.reconfigure()


@pytest.fixture
def model_factory(database):
    with open_model_factory() as factory:
        yield factory


@pytest.fixture
def create_model(model_factory):
    """A function that defines a model for this test only, and creates its table."""

    def create_table(name, /, **fields):
        model = model_factory.define_model(name, **fields)
        model_factory.create_tables()
        return model

    return create_table


def pop_event_keys(sent):
    """Return the keys of the events since the last call."""
    keys = [event.key for event in sent.events]
    sent.clear()
    return keys


def get_payload_schema(catalog_key):
    document = json.loads(run_command("streaming_manifest", "--asyncapi"))
    return document["components"]["messages"][catalog_key]["payload"]


def remove_invoice_mappings():
    declarations.clear()
    for key in [key for key in catalog if key.startswith("invoice.")]:
        del catalog[key]


def replace_invoice_mapping(track, **options):
    """Declare the invoice as the next release of the project would, and return its mapping."""
    remove_invoice_mappings()
    track(Invoice, "invoice", **options)
    return get_mappings()[-1]
