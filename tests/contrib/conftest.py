import psycopg
import pytest


@pytest.fixture
def execute_externally(database):
    """Runs SQL on a connection that no query cache observes."""
    with psycopg.connect(database, autocommit=True) as other:
        yield other.execute
