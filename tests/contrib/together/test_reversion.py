"""django-reversion restores a version with a raw save, as `loaddata` does."""

import pytest
import reversion
from reversion.models import Version

from tests.contrib.together.books.models import Versioned


@pytest.fixture
def version(sent, track_transactions):
    track_transactions(Versioned)
    with reversion.create_revision():
        Versioned.objects.create(status="APPROVED")
    return Version.objects.get()


def test_revert_to_earlier_version_publishes_status_change(sent, version):
    version.revert()
    assert sent.names == ["posted"]
    Versioned.objects.update(status="CANCELED")
    version.revision.revert()
    assert sent.names == ["posted", "canceled", "committed"]


def test_recovering_deleted_row_publishes_posted_again(sent, version):
    Versioned.objects.all().delete()
    version.revert()
    assert sent.names == ["posted", "posted"]
