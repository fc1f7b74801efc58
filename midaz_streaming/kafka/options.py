"""Translates the settings into librdkafka's options."""

import logging
from typing import Any

from confluent_kafka import KafkaException, Producer

from midaz_streaming.conf import conf
from midaz_streaming.contract.serialization import MAX_BODY_BYTES

# The largest legal record: its body, and an allowance for its key, headers and batch overhead.
MAX_RECORD_BYTES = MAX_BODY_BYTES + 65_536
_ACKS = frozendict({"all": -1, "leader": 1, "none": 0})


def build_client_options(
    defaults: dict[str, Any] | None = None, *, consuming: bool = False
) -> dict[str, Any]:
    """Return the connection options, overridden by `defaults` and then by the user's options.

    With `consuming`, connect to STREAMING_CONSUMER_BROKERS if that is set.
    """
    user_options = conf.kafka_options
    protocol = "ssl" if conf.tls_enabled else "plaintext"
    if conf.sasl_mechanism or user_options.keys() & {"sasl.mechanism", "sasl.mechanisms"}:
        protocol = f"sasl_{protocol}"
    brokers = conf.consumer_brokers if consuming and conf.consumer_brokers else conf.brokers
    options: dict[str, Any] = {
        "bootstrap.servers": ",".join(brokers),
        "client.id": conf.client_id or conf.source,
        "security.protocol": protocol,
        "reconnect.backoff.max.ms": 2000,
        "socket.connection.setup.timeout.ms": 8000,
        "socket.keepalive.enable": True,
        "logger": logging.getLogger("midaz_streaming.kafka"),
    }
    if conf.tls_ca_cert:
        options["ssl.ca.pem"] = conf.tls_ca_cert
    if conf.sasl_mechanism:
        options["sasl.mechanism"] = conf.sasl_mechanism
        options["sasl.username"] = conf.sasl_username
        options["sasl.password"] = conf.sasl_password
    return options | (defaults or {}) | user_options


def get_max_batch_bytes() -> int:
    """Return the size of the largest batch that the producer sends."""
    return max(MAX_RECORD_BYTES, conf.batch_max_bytes)


def build_producer_options(*, consuming: bool = False) -> dict[str, Any]:
    """Return the options of the event producer or, with `consuming`, the dead-letter producer."""
    defaults = {
        "acks": _ACKS[conf.required_acks],
        "enable.idempotence": conf.required_acks == "all" and conf.record_retries > 0,
        "retries": conf.record_retries,
        "linger.ms": conf.batch_linger_ms,
        "batch.size": conf.batch_max_bytes,
        "queue.buffering.max.messages": conf.max_buffered_records,
        "message.timeout.ms": conf.record_delivery_timeout_s * 1000,
        "message.max.bytes": get_max_batch_bytes(),
        "compression.type": conf.compression,
        "partitioner": "murmur2_random",
    }
    if conf.topic_auto_provision:
        # Otherwise the first metadata request could create the topic with the broker's defaults.
        defaults["allow.auto.create.topics"] = False
    return build_client_options(defaults, consuming=consuming)


def build_consumer_options(group: str) -> dict[str, Any]:
    """Return the options of a consumer in `group` that commits its offsets explicitly."""
    defaults = {
        "auto.offset.reset": "earliest",
        "topic.metadata.refresh.interval.ms": 3000,
        "fetch.queue.backoff.ms": 20,
        "queued.max.messages.kbytes": 16_384,
    }
    if str(conf.kafka_options.get("group.protocol")).lower() != "consumer":
        # With group.protocol=consumer these are broker settings, and librdkafka rejects them.
        defaults |= {"session.timeout.ms": 10_000, "heartbeat.interval.ms": 1000}
    # Only the caller knows which records are handled, so the user can't override these.
    return build_client_options(defaults, consuming=True) | {
        "group.id": group,
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
    }


def find_security_errors() -> list[str]:
    """Describe each TLS or SASL setting that librdkafka would silently ignore."""
    options = build_client_options()
    protocol = str(options["security.protocol"]).lower()
    uses_tls, uses_sasl = protocol.endswith("ssl"), protocol.startswith("sasl")
    credentials = (conf.sasl_mechanism, conf.sasl_username, conf.sasl_password)
    errors = []
    if any(credentials) and not all(credentials):
        errors.append(
            "STREAMING_SASL_MECHANISM, STREAMING_SASL_USERNAME and STREAMING_SASL_PASSWORD must be "
            "set together."
        )
    if uses_sasl and not uses_tls and not conf.sasl_allow_plaintext:
        errors.append(
            "SASL without TLS sends credentials in the clear: set STREAMING_TLS_ENABLED=true, or "
            "STREAMING_SASL_ALLOW_PLAINTEXT=true on a network that you trust."
        )
    if not uses_tls and (conf.tls_enabled or _has_option(options, "ssl.")):
        errors.append(
            "TLS settings are given, but the connection would be plain text: set "
            "STREAMING_TLS_ENABLED=true, and remove any security.protocol from "
            "STREAMING_KAFKA_OPTIONS."
        )
    if not uses_sasl and _has_option(options, "sasl.", "oauth_cb"):
        errors.append(
            "SASL settings are given, but the connection would not log in with them: name a "
            "sasl.mechanism in STREAMING_KAFKA_OPTIONS, and remove any security.protocol from it."
        )
    return errors


def find_option_errors() -> list[str]:
    """Have librdkafka validate the options, on a producer that has no brokers."""
    options = {
        name: value
        for name, value in build_producer_options().items()
        if not name.endswith(("_cb", "logger", "bootstrap.servers", "broker.list", "debug"))
    }
    protocol = "ssl" if _has_option(options, "ssl.") else "plaintext"
    try:
        Producer(options | {"security.protocol": protocol, "log_level": 0})
    except KafkaException as error:
        return [
            "The Kafka client, librdkafka, refuses the settings or STREAMING_KAFKA_OPTIONS: "
            f"{error.args[0].str()}"
        ]
    return []


def _has_option(options: dict[str, Any], *prefixes: str) -> bool:
    return any(name.startswith(prefixes) for name in options)
