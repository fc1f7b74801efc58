"""The shipped alert rules, evaluated by promtool on series with one sample a minute."""

import json
import subprocess

import pytest

from tests.conftest import require_programs
from tests.processes import ROOT
from tests.servers.base import find_program

LABELS = '{job="ledger",instance="a"}'
DEAD_LETTERS = "streaming_consumer_dlq_total"
AUDIT = "streaming_audit_clean_timestamp_seconds"
STARTED = "process_start_time_seconds"
# Each case has an alert, its input series, and whether it fires at some minutes.
CASES = {
    "late_events": (
        "StreamingEventsLate",
        {"streaming_outbox_oldest_age_seconds": "0 60 120 0"},
        {1: False, 2: True, 3: False},
    ),
    "parked_event": (
        "StreamingEventParked",
        {"streaming_outbox_parked": "0 1 0"},
        {0: False, 1: True, 2: False},
    ),
    "failing_handler": (
        "StreamingHandlerFailing",
        {"streaming_consumer_oldest_retry_age_seconds": "0+60x6"},
        {5: False, 6: True},
    ),
    "dead_letter": (
        "StreamingDeadLetter",
        {DEAD_LETTERS: "0x20 1x30", STARTED: "0x51"},
        {5: False, 22: True, 40: False},
    ),
    "dead_letter_before_first_scrape": (
        "StreamingDeadLetter",
        {DEAD_LETTERS: "_x20 1x30"},
        {22: True, 40: False},
    ),
    "dead_letter_restores_count_after_restart": (
        "StreamingDeadLetter",
        {DEAD_LETTERS: "1x51", STARTED: "0x20 1260x30"},
        {20: False, 22: True, 40: False},
    ),
    "audit_never_clean": ("StreamingAuditNotClean", {STARTED: "0x20"}, {20: True}),
    "audit_not_clean_for_a_day": (
        "StreamingAuditNotClean",
        {AUDIT: "0x1620"},
        {25 * 60: False, 27 * 60: True},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_alert_fires_only_while_its_condition_holds(case, tmp_path):
    with require_programs():
        promtool = find_program("promtool", "prometheus")
    alert, series, expected_by_minute = CASES[case]
    expression = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}})'
    test = {
        "interval": "1m",
        "input_series": [
            {"series": name + LABELS, "values": values} for name, values in series.items()
        ],
        "promql_expr_test": [
            {
                "expr": expression,
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": "{}", "value": 1}] if is_firing else [],
            }
            for minute, is_firing in expected_by_minute.items()
        ],
    }
    path = tmp_path / "test.yml"
    path.write_text(json.dumps({"rule_files": [str(ROOT / "docs/alerts.yml")], "tests": [test]}))
    result = subprocess.run([promtool, "test", "rules", path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
