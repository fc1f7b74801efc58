from testproject.settings import *  # noqa: F403

# Last, so that its handler fails after the ledger's has moved the money.
INSTALLED_APPS = [*INSTALLED_APPS, "tests.chaos"]  # noqa: F405
DATABASES["default"]["CONN_MAX_AGE"] = None  # noqa: F405
