"""Custom headers, mutual TLS, and a sink that the project defines."""

import ssl

import pytest
import trustme
from django.core.exceptions import ValidationError

from midaz_streaming.hub import sinks
from midaz_streaming.hub.models import Delivery, Subscription
from midaz_streaming.hub.sender import send_immediately
from tests.integration.hub.conftest import (
    MESSAGE,
    ApiClient,
    create_subscription,
    queue_deliveries,
    run_receiver,
)
from tests.servers import wait_until

AUTHORITY = trustme.CA()
CA_PEM = AUTHORITY.cert_pem.bytes().decode()


def issue_client_certificate(authority):
    certificate = authority.issue_cert("hub.test")
    return {
        "client_certificate": "".join(pem.bytes().decode() for pem in certificate.cert_chain_pems),
        "client_key": certificate.private_key_pem.bytes().decode(),
    }


def test_mutual_tls_accepts_only_subscription_with_trusted_certificate(start_sending):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)
    AUTHORITY.configure_trust(context)
    trusted = issue_client_certificate(AUTHORITY.create_child_ca())
    with run_receiver(context) as server:
        subscription = create_subscription(
            f"{server.url}/pix",
            ca_certificate=CA_PEM,
            headers={"Authorization": "Bearer 1"},
            **trusted,
        )
        subscription.full_clean()
        queue_deliveries(subscription, 3)
        start_sending()
        wait_until(lambda: len(server.calls["/pix"]) == 3)
        # These must not reuse the connection that the first subscription authenticated.
        for fields in (
            {"ca_certificate": CA_PEM},
            {"ca_certificate": CA_PEM, **issue_client_certificate(trustme.CA())},
            trusted,
        ):
            queue_deliveries(create_subscription(f"{server.url}/refused", **fields))
        wait_until(lambda: not Delivery.objects.filter(attempts=0).exists())
    assert list(server.calls) == ["/pix"]
    assert server.calls["/pix"][0].headers["Authorization"] == "Bearer 1"
    assert Delivery.objects.filter(delivered=True).count() == 3
    assert Delivery.objects.latest("id").last_error.startswith("The TLS certificate was refused")


@pytest.mark.parametrize(
    ("changes", "field_name", "expected_text"),
    [
        ({"client_key": ""}, "client_key", "private key in PEM"),
        ({"client_certificate": "text"}, "client_certificate", "PEM format"),
        ({"client_certificate": CA_PEM}, "client_key", "cannot be used together"),
        (
            {"ca_certificate": AUTHORITY.private_key_pem.bytes().decode()},
            "ca_certificate",
            "private key",
        ),
        ({"role_arn": "arn:aws:iam::111122223333:role/a"}, "role_arn", "does not use"),
    ],
    ids=["no key", "not PEM", "key of another certificate", "key as CA", "role on webhook"],
)
def test_invalid_credentials_name_their_field(changes, field_name, expected_text):
    fields = issue_client_certificate(AUTHORITY) | changes
    subscription = Subscription(
        tenant_id="a", event_types=["*"], endpoint="https://a.test", **fields
    )
    with pytest.raises(ValidationError) as raised:
        subscription.clean()
    assert list(raised.value.message_dict) == [field_name]
    assert expected_text in raised.value.messages[0]


def test_registered_sink_receives_batches_and_its_errors_are_retried(
    start_sending, client, monkeypatch
):
    batches = []

    class ListSink(sinks.Sink):
        max_batch_size = 4

        async def send_messages(self, messages, context):
            if self.subscription.endpoint == "broken":
                raise RuntimeError("s3cret")
            batches.append([message.event_id for message in messages])
            return [sinks.Result("Stored\0", delivered=True)] * len(messages)

    monkeypatch.setattr(sinks, "_registry", dict(sinks._registry))
    sinks.register_sink("list", ListSink)
    subscription = create_subscription("working", sink="list")
    subscription.full_clean()
    queue_deliveries(subscription, 6)
    start_sending()
    wait_until(lambda: Delivery.objects.filter(delivered=True).count() == 6)
    assert batches == [["e0", "e1", "e2", "e3"], ["e4", "e5"]]
    broken, unknown = send_immediately(
        [(Subscription(sink="list", endpoint="broken"), MESSAGE), (Subscription(sink="x"), MESSAGE)]
    )
    assert broken == sinks.Result("The hub could not send it (RuntimeError)")
    assert "not registered" in unknown.text and not unknown.final
    body = {"event_types": ["*"], "sink": "list", "endpoint": "working"}
    error = ApiClient(client, "acme").send_request("POST", "subscriptions", body, status=422)
    assert "not available" in error["errors"]["sink"][0]
