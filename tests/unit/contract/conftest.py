import pytest

from midaz_streaming.contract.catalog import catalog


@pytest.fixture
def isolated_catalog():
    """The catalog, which is restored when the test ends."""
    original = dict(catalog)
    yield catalog
    catalog.clear()
    catalog.update(original)
