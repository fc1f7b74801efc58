"""Each tox environment runs on the database drivers that it names."""

import os

from django.db import connection

from tests.support import parametrize_databases


@parametrize_databases("postgresql", "mysql")
def test_django_uses_the_chosen_driver(database):
    chosen = os.environ.get("DRIVERS", "").split()
    expected = {
        "postgresql": "psycopg2" if "psycopg2" in chosen else "psycopg",
        "mysql": "MySQLdb" if "mysqlclient" in chosen else "pymysql",
    }
    assert connection.Database.__name__ == expected[connection.vendor]
