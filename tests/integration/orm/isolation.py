from django.db import connection
from django.db.backends.postgresql.psycopg_any import IsolationLevel

from tests.conftest import use_database


def use_isolation_level(database, level="repeatable read"):
    """Reconnect to the `database` fixture's URL at an isolation level, until the block ends."""
    if connection.vendor == "postgresql":
        level = IsolationLevel[level.upper().replace(" ", "_")]
    return use_database("default", database, OPTIONS={"isolation_level": level})
