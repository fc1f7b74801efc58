import pytest

from tests.integration.mapping.conftest import track  # noqa: F401
from tests.models import open_model_factory


@pytest.fixture
def model_factory(database):
    with open_model_factory() as factory:
        yield factory
