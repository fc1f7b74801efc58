import pytest
from django.core.management import call_command

from tests.conftest import clear_tables, use_database


@pytest.fixture(scope="session")
def migrated(postgresql, django_db_blocker):
    """The models on the page have no migrations."""
    url = postgresql.create("ledgers")
    with django_db_blocker.unblock(), use_database("default", url):
        call_command("migrate", run_syncdb=True, verbosity=0)
    return url


@pytest.fixture
def database(migrated, django_db_blocker):
    with django_db_blocker.unblock(), use_database("default", migrated):
        clear_tables()
        yield migrated
