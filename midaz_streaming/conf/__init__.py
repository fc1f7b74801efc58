"""The `STREAMING_*` settings: from Django's settings, else the environment, else the default."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Q
lazy from environ import FileAwareMapping

from midaz_streaming.conf import parsers
from midaz_streaming.conf.parsers import (
    build_choice_parser,
    build_integer_parser,
    parse_boolean,
    parse_mapping,
    parse_text,
)

PREFIX = "STREAMING_"

# Settings of Lerian's lib-streaming that tune mechanisms which this package does not have.
WITHOUT_EFFECT = (
    "CB_FAILURE_RATIO",
    "CB_MIN_REQUESTS",
    "CB_TIMEOUT_S",
    "IMPORTANT_EMIT_TIMEOUT_MS",
    "EVENT_POLICIES",
    "CONSUMER_CLIENT_ID",
    "CONSUMER_CLOSE_TIMEOUT_S",
    "CONSUMER_HALT_BACKOFF_MS",
    "CONSUMER_POLL_TIMEOUT_MS",
    "CONSUMER_RETRY_INLOOP_MAX_DWELL_MS",
    "SCHEMA_REGISTRY_URL",
    "SCHEMA_REGISTRY_USERNAME",
    "SCHEMA_REGISTRY_PASSWORD",
)


class Setting[T]:
    """One setting, parsed on first use."""

    def __init__(self, parse: Callable[[Any], T], default: T, *aliases: str) -> None:
        self._aliases = [PREFIX + alias for alias in aliases]
        self._parse = parse
        self._default = default

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.attribute = attribute
        self.name = PREFIX + attribute.upper()
        self.names = [self.name, *self._aliases]

    def __get__(self, conf: Conf, owner: type) -> T:
        try:
            raw_value, _ = self.get_raw_value()
            value = self._default if raw_value is None else self._parse(raw_value)
        except OSError as error:
            raise ImproperlyConfigured(f"{self.name}_FILE can't be read: {error}.") from None
        except ValueError as error:
            raise ImproperlyConfigured(f"{self.name} {error}.") from None
        vars(conf)[self.attribute] = value
        return value

    def get_raw_value(self) -> tuple[Any, str]:
        """Return the unparsed value and its origin: "settings", "environment" or "default"."""
        for name in self.names:
            if (value := getattr(settings, name, None)) is not None and parse_text(value):
                return value, "settings"
        # Not `Env`, which would take a password that starts with $ for another variable.
        # Importing django-environ takes milliseconds, so it waits until a file is named.
        has_file = any(f"{name}_FILE" in os.environ for name in self.names)
        environment = FileAwareMapping() if has_file else os.environ
        values = (environment.get(name, "") for name in self.names)
        value = next(filter(str.strip, values), "").rstrip("\r\n")
        return (value, "environment") if value.strip() else (None, "default")


class Conf:
    """The parsed settings. Each attribute is cached until `reset()`."""

    enabled = Setting(parse_boolean, False)
    cloudevents_source = Setting(parsers.parse_source, "")
    backend = Setting[Any](parsers.parse_path, "kafka")
    test_backend = Setting[Any](parsers.parse_path, "memory")
    outbox = Setting(parse_boolean, True)
    partition_key = Setting(build_choice_parser("tenant", "transaction"), "tenant")
    standard_headers = Setting(parse_boolean, False)

    transaction_model = Setting(parse_text, "")
    transaction_fields = Setting(parse_mapping, dict[Any, Any]())
    operation_fields = Setting(parse_mapping, dict[Any, Any]())
    operation_filter = Setting[Q | None](parsers.parse_condition, None)
    status_values = Setting(parse_mapping, dict[Any, Any]())
    payload_hook = Setting[Callable[[dict[str, Any]], Any] | None](parsers.parse_function, None)
    tenant_resolver = Setting[Callable[[], Any] | None](parsers.parse_function, None)
    tenant_context = Setting[Callable[[str], AbstractContextManager[object]] | None](
        parsers.parse_optional_function, None
    )
    event_log_retention_days = Setting(build_integer_parser(1), 90)
    audit_exclude = Setting(parse_mapping, dict[Any, Any]())

    brokers = Setting[tuple[str, ...]](parsers.parse_brokers, ())
    client_id = Setting(parsers.parse_name, "")
    batch_linger_ms = Setting(build_integer_parser(0), 5)
    record_retries = Setting(build_integer_parser(0), 10)
    batch_max_bytes = Setting(build_integer_parser(1), 1_048_576)
    max_buffered_records = Setting(build_integer_parser(1), 10_000)
    record_delivery_timeout_s = Setting(build_integer_parser(1), 30)
    close_timeout_s = Setting(build_integer_parser(1), 30)
    compression = Setting(build_choice_parser("snappy", "lz4", "zstd", "gzip", "none"), "lz4")
    required_acks = Setting(build_choice_parser("all", "leader", "none"), "all")
    tls_enabled = Setting(parse_boolean, False)
    tls_ca_cert = Setting(parsers.parse_certificate, "")
    sasl_mechanism = Setting(build_choice_parser("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"), "")
    sasl_username = Setting(parse_text, "")
    sasl_password = Setting(str, "")
    sasl_allow_plaintext = Setting(parse_boolean, False, "ALLOW_PLAINTEXT_SASL")
    topic_auto_provision = Setting(parse_boolean, True)
    topic_partitions = Setting(build_integer_parser(-1), -1)
    topic_replication_factor = Setting(build_integer_parser(-1), -1)
    kafka_options = Setting(parse_mapping, dict[Any, Any]())
    signing_key_id = Setting(parsers.reject_signing, "", "SIGNING_KEY")

    consumer_enabled = Setting(parse_boolean, True)
    consumer_group = Setting(parsers.parse_name, "")
    consumer_apps = Setting[tuple[str, ...]](parsers.parse_sources, ())
    consumer_brokers = Setting[tuple[str, ...]](parsers.parse_brokers, ())
    consumer_retry_budget = Setting[int | None](build_integer_parser(0), None)
    consumer_retry_backoff_initial_ms = Setting(build_integer_parser(0), 100)
    consumer_retry_backoff_max_ms = Setting(build_integer_parser(0), 5000)
    consumer_inbox_retention_days = Setting[int | None](build_integer_parser(1), None)
    # lib-streaming's. The consumer refuses to start if they differ from what it would do.
    consumer_topics = Setting[list[str]](parsers.parse_list, [])
    consumer_expect_sources = Setting[list[str]](parsers.parse_list, [])
    consumer_commands = Setting[list[str]](parsers.parse_list, [])
    consumer_require_signatures = Setting(parse_boolean, False)

    hub_allow_private_sinks = Setting(parse_boolean, False)
    hub_encryption_keys = Setting[list[str]](parsers.parse_list, [])
    hub_api_authenticator = Setting[Callable[..., Any] | None](parsers.parse_function, None)

    #: The configuration errors that start-up found, if it did not raise them.
    startup_error = ""
    #: How many `override_settings` blocks that set `STREAMING_BACKEND` are active.
    backend_overrides: ClassVar[int] = 0

    def require_valid_configuration(self) -> None:
        """Raise `ImproperlyConfigured` if start-up found an error."""
        if self.startup_error:
            raise ImproperlyConfigured(self.startup_error)

    def is_set(self, attribute: str) -> bool:
        """Whether the project has set this attribute's setting, even to `None`."""
        name = PREFIX + attribute.upper()
        return getattr(settings, name, "") != "" or bool(os.environ.get(name, "").strip())

    @property
    def source(self) -> str:
        """`STREAMING_CLOUDEVENTS_SOURCE`, or Midaz's default if that is not set."""
        return self.cloudevents_source or "ledger"

    @property
    def hub_group(self) -> str:
        """The hub's own group, so that it takes no partitions from `streaming_consume`."""
        return f"{self.consumer_group}.hub"

    def reset(self) -> None:
        """Clear the cached values and `startup_error`."""
        vars(self).clear()


conf = Conf()
SETTINGS = [value for value in vars(Conf).values() if isinstance(value, Setting)]
