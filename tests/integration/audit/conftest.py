import pytest
from django.db import transaction

from midaz_streaming import flush
from tests.support import create_transaction


@pytest.fixture
def topic(kafka_stream):
    """The topic exists, and has the event of the transaction `first`."""
    with transaction.atomic():
        kafka_stream.first = create_transaction()
    assert flush()
    return kafka_stream
