"""freezegun replaces `datetime` with a subclass, and stops the clocks."""

from freezegun import freeze_time

import midaz_streaming
from tests.support import create_transaction
from tests.writes import in_and_out_of_atomic


@in_and_out_of_atomic
def test_frozen_time_is_published_and_does_not_stop_relay(sent, block):
    with freeze_time("2020-01-01 09:00:00.25"):
        with block():
            create_transaction()
        assert midaz_streaming.flush(5)
    create_transaction()
    assert midaz_streaming.flush(5)
    frozen, later = sent.events
    assert frozen.headers["ce-time"] == "2020-01-01T09:00:00.25Z"
    assert frozen.data["createdAt"] == "2020-01-01T09:00:00Z" != later.data["createdAt"]
