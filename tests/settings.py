import os
import sys
from importlib import import_module
from pkgutil import iter_modules

import environ
import pymysql

from testproject.settings import *  # noqa: F403
from tests import apps

_DRIVERS = os.environ.get("DRIVERS", "")
if "mysqlclient" not in _DRIVERS:
    pymysql.install_as_MySQLdb()
if "psycopg2" in _DRIVERS:
    # Django prefers psycopg 3, which the tests need for their own connections. Hide it meanwhile.
    import_module("psycopg")
    _psycopg, sys.modules["psycopg"] = sys.modules["psycopg"], None
    import_module("django.db.backends.postgresql.base")
    sys.modules["psycopg"] = _psycopg

# SQLite keeps Django's default options here, unlike in the test project.
DATABASES = {
    "default": environ.Env.db_url_config(os.environ.get("DATABASE_URL", "sqlite://:memory:"))
}
INSTALLED_APPS = [*INSTALLED_APPS, "midaz_streaming.hub"]  # noqa: F405
INSTALLED_APPS += [
    f"tests.apps.{module.name}" for module in iter_modules(apps.__path__) if module.ispkg
]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
STREAMING_HUB_ENCRYPTION_KEYS = os.environ.get(
    "STREAMING_HUB_ENCRYPTION_KEYS", "dGVzdC1rZXktb2YtbWlkYXotc3RyZWFtaW5nLWh1YiE="
)
