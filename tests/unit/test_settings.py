import base64

import pytest
import trustme
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError

from midaz_streaming import checks
from midaz_streaming.conf import conf
from midaz_streaming.consumer.registry import registry
from midaz_streaming.kafka.options import build_producer_options
from midaz_streaming.management.base import require_consumer
from midaz_streaming.redaction import describe_error
from testproject.ledger.models import Transaction
from tests.support import create_transaction, parametrize_databases, run_command

ENABLED = {"ENABLED": "true", "BROKERS": "127.0.0.1:1", "CLOUDEVENTS_SOURCE": "ledger"}
SASL = {"SASL_MECHANISM": "plain", "SASL_USERNAME": "app", "SASL_PASSWORD": "$hunter2"}
CA = base64.b64encode(trustme.CA().cert_pem.bytes()).decode()


@pytest.fixture
def set_environment(monkeypatch):
    monkeypatch.setattr("midaz_streaming.backends.is_test_environment", lambda: False)

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"STREAMING_{name}", value)
        conf.reset()

    yield set_variables
    conf.reset()


def test_values_with_spaces_and_mixed_case_are_normalized(set_environment, tmp_path):
    (tmp_path / "password").write_text("$ecret \n")
    set_environment(
        ENABLED=" Yes ",
        OUTBOX="F",
        BROKERS=" a:1, b:2,, [::1]:3,",
        COMPRESSION="ZSTD ",
        RECORD_RETRIES=" ",
        SASL_PASSWORD_FILE=str(tmp_path / "password"),
    )
    assert (conf.enabled, conf.outbox, conf.brokers) == (True, False, ("a:1", "b:2", "[::1]:3"))
    assert (conf.compression, conf.record_retries, conf.sasl_password) == ("zstd", 10, "$ecret ")


def test_django_setting_overrides_environment(set_environment, configure):
    set_environment(CLIENT_ID="environment", BATCH_LINGER_MS="9")
    configure(STREAMING_CLIENT_ID="settings", STREAMING_BATCH_LINGER_MS=0)
    assert (conf.client_id, conf.batch_linger_ms) == ("settings", 0)


@pytest.mark.parametrize(
    ("values", "number", "message"),
    [
        ({"ENABLED": "ture"}, 1, "STREAMING_ENABLED must be true or false"),
        ({"TLS_ENABLED": "2"}, 1, "STREAMING_TLS_ENABLED"),
        ({"CLOUDEVENTS_SOURCE": "My.Ledger"}, 1, "lower-case"),
        ({"BROKERS": "kafka://broker:9092"}, 1, "no scheme"),
        ({"BROKERS": "app:hunter2@broker:9092"}, 1, "with credentials"),
        ({"BROKERS": "broker"}, 1, "host:port"),
        ({"BATCH_MAX_BYTES": "1e3"}, 1, "whole number"),
        ({"CLOSE_TIMEOUT_S": "0"}, 1, "1 or more"),
        ({"TLS_CA_CERT": "hunter2"}, 1, "base64"),
        ({"BACKEND": "kafak"}, 1, "kafka, noop, console, memory"),
        ({"PAYLOAD_HOOK": "no.such"}, 1, "STREAMING_PAYLOAD_HOOK"),
        ({"KAFKA_OPTIONS": "hunter2"}, 1, "JSON object"),
        ({"SASL_PASSWORD_FILE": "/no/such/file"}, 1, "_FILE can't be read"),
        ({"SIGNING_KEY": "hunter2"}, 1, "can't sign events"),
        ({"BROKERS": " , "}, 2, "STREAMING_BROKERS is empty"),
        ({"CLOUDEVENTS_SOURCE": ""}, 3, "STREAMING_CLOUDEVENTS_SOURCE is empty"),
        (SASL, 4, "SASL without TLS"),
        ({"SASL_PASSWORD": "hunter2"}, 4, "set together"),
        ({"TLS_CA_CERT": CA}, 4, "would be plain text"),
        (
            {"TLS_ENABLED": "1", "KAFKA_OPTIONS": '{"security.protocol": "plaintext"}'},
            4,
            "would be plain text",
        ),
        ({"KAFKA_OPTIONS": '{"sasl.password": "hunter2"}'}, 4, "would not log in"),
        ({"KAFKA_OPTIONS": '{"lingr.ms": 1}'}, 4, "lingr.ms"),
    ],
)
def test_invalid_setting_fails_system_check(set_environment, values, number, message):
    set_environment(**ENABLED | values)
    [error] = checks.check_settings()
    assert (error.id, bool(error.hint)) == (f"midaz_streaming.E00{number}", True)
    assert message in error.msg
    assert "hunter2" not in str(error)


@pytest.mark.parametrize(
    "values",
    [
        ENABLED | SASL | {"SASL_ALLOW_PLAINTEXT": "t"},
        ENABLED | SASL | {"TLS_ENABLED": "true", "TLS_CA_CERT": CA},
        ENABLED
        | {
            "REQUIRED_ACKS": "none",
            "CB_TIMEOUT_S": "30",
            "EVENT_POLICIES": "x",
            "CONSUMER_ENABLED": "false",
            "CONSUMER_POLL_TIMEOUT_MS": "100",
            "TOPIC_PARTITIONS": "0",
        },
        ENABLED | {"BACKEND": " Console", "BROKERS": ""},
        {"ENABLED": "false", "BROKERS": "nonsense"},
    ],
)
def test_valid_settings_pass_system_check(set_environment, values):
    set_environment(**values)
    assert checks.check_settings() == []


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [("BROKER", "BROKERS"), ("ENABLE", "ENABLED"), ("SOURCE", "CLOUDEVENTS_SOURCE")],
)
def test_misspelled_setting_warns_with_suggestion(set_environment, name, suggestion):
    set_environment(**{name: "hunter2"})
    [warning] = checks.check_settings()
    assert (warning.id, warning.hint) == (
        "midaz_streaming.W001",
        f"Did you mean STREAMING_{suggestion}?",
    )
    assert "hunter2" not in str(warning)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CONSUMER_ENABLED", "false"),
        ("CONSUMER_TOPICS", "lerian.streaming.crm,legacy"),
        ("CONSUMER_EXPECT_SOURCES", "lender"),
        ("CONSUMER_COMMANDS", "crm"),
        ("CONSUMER_REQUIRE_SIGNATURES", "true"),
    ],
)
def test_consumer_refuses_lib_streaming_setting_it_would_violate(set_environment, name, value):
    set_environment(
        **ENABLED,
        CONSUMER_ENABLED="true",
        CONSUMER_GROUP="reports",
        CONSUMER_APPS="crm",
        CONSUMER_TOPICS="lerian.streaming.crm",
        CONSUMER_EXPECT_SOURCES="crm",
        CONSUMER_REQUIRE_SIGNATURES="false",
    )
    assert require_consumer(registry) == ("crm",)
    set_environment(**{name: value})
    with pytest.raises(CommandError, match=f"STREAMING_{name} is"):
        require_consumer(registry)


def test_every_producer_setting_reaches_librdkafka(set_environment):
    set_environment(
        **ENABLED | SASL,
        TLS_ENABLED="on",
        CLIENT_ID="me",
        BATCH_LINGER_MS="7",
        RECORD_RETRIES="2",
        BATCH_MAX_BYTES="500",
    )
    set_environment(
        MAX_BUFFERED_RECORDS="9",
        RECORD_DELIVERY_TIMEOUT_S="4",
        COMPRESSION="gzip",
        REQUIRED_ACKS="Leader",
        KAFKA_OPTIONS='{"retries": 3}',
    )
    expected = {
        "client.id": "me",
        "linger.ms": 7,
        "retries": 3,
        "batch.size": 500,
        "queue.buffering.max.messages": 9,
        "message.timeout.ms": 4000,
        "compression.type": "gzip",
        "acks": 1,
        "enable.idempotence": False,
        "security.protocol": "sasl_ssl",
        "sasl.mechanism": "PLAIN",
        "sasl.password": "$hunter2",
    }
    assert expected.items() <= build_producer_options().items()


def test_errors_are_described_without_credentials(set_environment):
    set_environment(SASL_PASSWORD="s3cret")
    text = describe_error(
        ValueError(
            "s3cret at postgres://app:hunter2@db, token='hunter2 x', Bearer hunter2\n\x1b"
            + "é" * 9000
        )
    )
    assert text.startswith(r"ValueError: *** at postgres://***@db, token=***, Bearer ***\n\x1bé")
    assert len(text.encode()) <= 4096


class OutboxExcludingRouter:
    def allow_migrate(self, db, app_label, **_):
        return app_label != "midaz_streaming"


def test_router_excluding_outbox_fails_check_and_write(sent, configure):
    configure(DATABASE_ROUTERS=[OutboxExcludingRouter()])
    with pytest.raises(CommandError, match=r"E006.*'default'"):
        run_command("check")
    with pytest.raises(ImproperlyConfigured, match="can't hold an outbox"):
        create_transaction()
    assert not Transaction.objects.exists()


@parametrize_databases("sqlite")
def test_missing_migration_fails_database_check(sent):
    run_command("migrate", "midaz_streaming", "zero")
    try:
        with pytest.raises(CommandError, match="E007"):
            run_command("check", "--database", "default")
    finally:
        run_command("migrate")
    assert "no issues" in run_command("check", "--database", "default")


def test_migrations_match_models(database):
    assert "No changes" in run_command("makemigrations", "--check", "--dry-run")


def test_startup_error_under_command_fails_write(database, configure):
    configure(STREAMING_ENABLED=True, STREAMING_BACKEND="kafka")
    with pytest.raises(ImproperlyConfigured, match="E002"):
        create_transaction()
    assert not Transaction.objects.exists()
