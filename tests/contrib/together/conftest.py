import pytest
from django.contrib.auth.models import User
from django.db.models import Q
from django.test import Client

from tests.apps.urls import JOB


@pytest.fixture
def track_transactions(sent, configure):
    """The operations of all these models can be soft-deleted."""
    return lambda model: configure(
        STREAMING_TRANSACTION_MODEL=model._meta.label, STREAMING_OPERATION_FILTER=Q(deleted=None)
    )


@pytest.fixture
def user(database):
    return User.objects.create_superuser("root")


@pytest.fixture
def run_in_request(user):
    """Runs a function as the view of a user's request, behind the packages' middleware."""
    client = Client()
    client.force_login(user)
    return lambda job: client.post("/", **{JOB: job})
