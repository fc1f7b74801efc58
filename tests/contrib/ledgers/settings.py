"""A project whose apps are the recipes of docs/recipes.md."""

from tests.settings import *  # noqa: F403

INSTALLED_APPS = [
    *INSTALLED_APPS,  # noqa: F405
    "mptt",
    "hordak",
    "payments",
    "django_ledger",
    "tests.contrib.ledgers.books",
    "tests.contrib.ledgers.checkout",
    "tests.contrib.ledgers.journal",
]
STREAMING_TRANSACTION_MODEL = None

PAYMENT_HOST = "localhost"
PAYMENT_MODEL = "checkout.Payment"
PAYMENT_VARIANTS = {"default": ("payments.dummy.DummyProvider", {})}
