"""The one table of causes and remedies behind `streaming_status`, the admin and the health view."""

from collections.abc import Sequence
from typing import NamedTuple

from midaz_streaming.models import ParkReason


class Problem(NamedTuple):
    """Something that needs an operator, and what the operator should do.

    `detail` is the underlying error, which can name hosts and users. The health view omits it.
    """

    cause: str
    remedy: str
    detail: str = ""

    def describe(self) -> str:
        """Return the cause, followed by the detail if there is one."""
        return f"{self.cause} ({self.detail})" if self.detail else self.cause


COMPACTED_TOPIC = Problem(
    "The topic is compacted, so Kafka would delete most of its events. They wait in the outbox.",
    "Set the topic's cleanup.policy to delete.",
)
LEADERLESS_PARTITION = Problem(
    "A partition of the topic has no leader.",
    "Start the brokers that hold its replicas. Other partitions are not affected.",
)
UNAUTHORIZED_TOPIC = Problem(
    "This Kafka user may not use the topic.",
    "Grant it the ACLs that docs/brokers.md lists.",
)
MISSING_TOPIC = Problem(
    "The topic is missing.",
    "Create it, or let STREAMING_TOPIC_AUTO_PROVISION do so with the first event.",
)
UNRESPONSIVE_BROKER = Problem(
    "The broker did not answer in time.",
    "Check that it is running, and the firewall and route to STREAMING_BROKERS.",
)
UNKNOWN_ERROR = Problem(
    "The backend reports an error when it sends events.",
    "Fix what the error names. The events are retried until they are accepted.",
)
NO_SENDER = Problem(
    "No process is sending from this outbox.",
    "Check that STREAMING_ENABLED is true, or start manage.py streaming_relay.",
)
SLOW_SENDER = Problem(
    "A process is sending, and has not caught up with the backlog.",
    "Wait for it, or start manage.py streaming_relay on a machine with spare CPU.",
)

# Lower-case fragments of librdkafka's error names and messages. The first match wins, so a
# specific cause comes before the general errors that accompany it.
_ERROR_PATTERNS: tuple[tuple[tuple[str, ...], Problem], ...] = (
    (("cleanup.policy=compact",), COMPACTED_TOPIC),
    (
        ("certificate verify failed", "hostname mismatch"),
        Problem(
            "The broker's certificate is not trusted.",
            "Set STREAMING_TLS_CA_CERT to its CA, and use a host name that the certificate lists.",
        ),
    ),
    (
        ("unsupported sasl mechanism",),
        Problem(
            "The broker does not offer this SASL mechanism.",
            "Set STREAMING_SASL_MECHANISM to one that it has enabled.",
        ),
    ),
    (
        ("authentication error", "authentication failed"),
        Problem(
            "The broker rejected the login: wrong user name or password.",
            "Correct STREAMING_SASL_USERNAME and STREAMING_SASL_PASSWORD.",
        ),
    ),
    (
        ("cluster_authorization_failed", "cluster authorization failed"),
        Problem(
            "The broker refuses to give this Kafka user a producer id.",
            "Grant it Write on the topic, as docs/brokers.md lists. With Amazon MSK's IAM, also "
            "grant kafka-cluster:WriteDataIdempotently.",
        ),
    ),
    (("topic_authorization_failed", "topic authorization failed"), UNAUTHORIZED_TOPIC),
    (
        ("not_enough_replicas", "in-sync replicas"),
        Problem(
            "The topic has fewer in-sync replicas than its min.insync.replicas.",
            "Start the brokers that are down, and let their replicas catch up.",
        ),
    ),
    (("leader_not_available", "leader not available"), LEADERLESS_PARTITION),
    (
        ("unsupported_compression_type", "unsupported_for_message_format"),
        Problem(
            "The broker does not support this compression codec.",
            "Set STREAMING_COMPRESSION to gzip or none.",
        ),
    ),
    (("unknown_topic",), MISSING_TOPIC),
    (
        ("failed to resolve",),
        Problem(
            "The broker's host name is unknown.",
            "Correct STREAMING_BROKERS, or this machine's DNS.",
        ),
    ),
    (
        ("connection refused",),
        Problem(
            "The connection was refused: nothing listens there.",
            "Start the broker, or correct the port in STREAMING_BROKERS.",
        ),
    ),
    (
        ("ssl handshake failed", "in state ssl_handshake"),
        Problem(
            "The TLS handshake failed, as it does when the broker's listener is plain text.",
            "Use the port of the broker's TLS listener, or set STREAMING_TLS_ENABLED=false.",
        ),
    ),
    (
        ("disconnected", "invalid response size"),
        Problem(
            "The broker closed the connection, so its listener probably expects another protocol.",
            "Match STREAMING_TLS_ENABLED and STREAMING_SASL_* to the listener on that port. If "
            "only large requests fail, as on Azure Event Hubs, lower STREAMING_BATCH_MAX_BYTES.",
        ),
    ),
    (("timed out", "timed_out", "all_brokers_down"), UNRESPONSIVE_BROKER),
)

# What to do before an event that is parked for each reason is requeued.
PARK_REMEDIES = frozendict[str, str](
    {
        ParkReason.TENANT: "Correct the row's tenant, or give a tenant when you requeue.",
        ParkReason.HOOK: "Fix the payload hook: STREAMING_PAYLOAD_HOOK, or track(payload_hook=).",
        ParkReason.TOO_LARGE: "Shrink the row, or trim the payload in STREAMING_PAYLOAD_HOOK.",
        ParkReason.PAYLOAD: "Correct the value that the error names, in the row or its mapping.",
        ParkReason.UNREADABLE: (
            "Fix what the error names, which is often STREAMING_TENANT_CONTEXT. If raw SQL "
            "deleted the row, or the event names no row, discard it and run streaming_audit."
        ),
        ParkReason.REFUSED: (
            "Fix what the error names on the broker. For an event that is too large, raise the "
            "topic's max.message.bytes, and any message.max.bytes in STREAMING_KAFKA_OPTIONS."
        ),
    }
)


def diagnose_errors(errors: Sequence[str], default: Problem = UNKNOWN_ERROR) -> Problem:
    """Return the problem that explains `errors`, with the matching error as its detail."""
    for fragments, problem in _ERROR_PATTERNS:
        for error in errors:
            if any(fragment in error.lower() for fragment in fragments):
                return problem._replace(detail=error)
    return default._replace(detail=errors[0] if errors else "")
