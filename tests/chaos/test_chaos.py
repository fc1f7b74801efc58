import pytest

from tests.chaos.auditing import REPAIR_VIOLATIONS
from tests.chaos.run import run_chaos
from tests.conftest import require_programs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_run_with_the_outbox_breaks_no_promise():
    with require_programs():
        statistics, violations = run_chaos(2000, seed=7)
    assert violations == dict.fromkeys(violations, 0)
    assert statistics["events"] > 2000
    assert statistics["of them about entities"] > 500
    assert statistics["more that a restore undid"] > 0
    assert statistics["of them found by the audit"] > 0


def test_run_without_the_outbox_has_losses_that_the_audit_repairs():
    with require_programs():
        statistics, violations = run_chaos(1000, seed=7, outbox=False)
    assert violations["lost"] > 0
    assert violations["wrong balances"] > 0
    assert statistics["rows with a wrong last event"] > 50
    assert [violations[name] for name in REPAIR_VIOLATIONS] == [0, 0, 0]
