"""A django-tenants project. `LISTED_IN` says which of its lists have the app."""

import os

from tests.settings import *  # noqa: F403

_DJANGO = [item for item in INSTALLED_APPS if item.startswith("django.")]  # noqa: F405
_LISTS = os.environ.get("LISTED_IN", "shared")

SHARED_APPS = ["django_tenants", "tests.contrib.tenants.customers", *_DJANGO]
SHARED_APPS += ["testproject.ledger", "tests.apps.shop"]  # The shared test helpers import these.
SHARED_APPS += ["midaz_streaming", "midaz_streaming.hub"] * ("shared" in _LISTS)
TENANT_APPS = [*_DJANGO, "tests.apps.bank"]
TENANT_APPS += ["midaz_streaming"] * ("tenant" in _LISTS)
INSTALLED_APPS = list(dict.fromkeys(SHARED_APPS + TENANT_APPS))

TENANT_MODEL = "customers.Customer"
TENANT_DOMAIN_MODEL = "customers.Domain"
DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"  # noqa: F405
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
MIDDLEWARE = ["django_tenants.middleware.main.TenantMainMiddleware", *MIDDLEWARE]  # noqa: F405
ALLOWED_HOSTS = [".test"]

STREAMING_TRANSACTION_MODEL = "bank.Transfer"
