"""The table of causes and remedies, on errors that no local broker produces reliably."""

import pytest

from midaz_streaming.models import ParkReason
from midaz_streaming.ops.problems import PARK_REMEDIES, UNKNOWN_ERROR, diagnose_errors


@pytest.mark.parametrize(
    ("error", "expected_text"),
    [
        # A real lookup would leave this machine.
        ("kafka:9092/bootstrap: Failed to resolve 'kafka:9092'", "host name is unknown"),
        ("sasl_ssl://kafka:9093/1: Connection setup timed out in state CONNECT", "did not answer"),
        ("Disconnected: closed by peer (after 3ms in state SSL_HANDSHAKE)", "TLS handshake"),
        ("UNSUPPORTED_FOR_MESSAGE_FORMAT: Broker: Message format", "STREAMING_COMPRESSION"),
        ("sasl_ssl://kafka:9093/0: Disconnected (after 5ms in state UP)", "BATCH_MAX_BYTES"),
    ],
)
def test_diagnose_errors_picks_specific_error_over_general_one(error, expected_text):
    problem = diagnose_errors(["1/1 brokers are down", error])
    assert expected_text in f"{problem.cause} {problem.remedy}"
    assert problem.detail == error


def test_diagnose_errors_keeps_unrecognized_error_as_detail():
    assert diagnose_errors(["ValueError: no"]) == UNKNOWN_ERROR._replace(detail="ValueError: no")


def test_every_park_reason_has_remedy():
    assert set(PARK_REMEDIES) == set(ParkReason.values)
