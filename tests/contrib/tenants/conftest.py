import pytest
from django.core.management import call_command
from django_tenants.utils import schema_context

from tests.conftest import clear_tables, use_database
from tests.contrib.tenants.customers.models import Customer, Domain

ENGINE = "django_tenants.postgresql_backend"
SCHEMAS = ("public", "a", "b")


@pytest.fixture(scope="session")
def migrated(postgresql, django_db_blocker):
    url = postgresql.create("tenants")
    with django_db_blocker.unblock(), use_database("default", url, ENGINE=ENGINE):
        call_command("migrate_schemas", verbosity=0)
        for name in SCHEMAS:
            Customer(schema_name=name).save(verbosity=0)
    return url


@pytest.fixture
def database(migrated, django_db_blocker):
    """The public schema and those of the tenants `a` and `b`, all empty."""
    with django_db_blocker.unblock(), use_database("default", migrated, ENGINE=ENGINE):
        for name in SCHEMAS:
            with schema_context(name):
                clear_tables()
        for customer in Customer.objects.bulk_create(
            Customer(schema_name=item) for item in SCHEMAS
        ):
            Domain.objects.create(tenant=customer, domain=f"{customer.schema_name}.test")
        yield migrated
