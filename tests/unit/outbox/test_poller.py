"""When a poller releases its lease, by a simulated clock."""

from unittest.mock import Mock

import pytest

from midaz_streaming.outbox import poller, sender


@pytest.mark.parametrize(
    ("failure_times", "is_release_expected"),
    [(range(1, 30), True), (range(1, 30, 5), True), ([1], False), ([1, 20], False)],
    ids=["each second", "slow retries", "one failure", "separate failures"],
)
def test_lease_is_released_only_while_failures_continue(
    monkeypatch, failure_times, is_release_expected
):
    clock = Mock(return_value=0)
    for module in (poller, sender):
        monkeypatch.setattr(module, "monotonic", clock)
    outbox_sender = sender.OutboxSender(Mock(), "lerian.streaming.ledger")
    outbox_poller = poller.OutboxPoller(outbox_sender, "ledger", preferred=True)
    outbox_poller.lease = lease = Mock()
    repository = Mock(**{"peek_rows.return_value": (False, False)})
    for now in range(30):
        clock.return_value = now
        if now in failure_times:
            outbox_sender.failed_at = now
        outbox_poller.run(repository)
    assert lease.release.called is is_release_expected
