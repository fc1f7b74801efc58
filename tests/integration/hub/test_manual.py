"""The code in the hub's pages of the manual."""

import json
from types import SimpleNamespace

from midaz_streaming.hub import sinks
from midaz_streaming.hub.models import Subscription
from midaz_streaming.hub.probe import send_test_events
from tests.manual import read_code


def run_block(page_name, marker, **namespace):
    [code] = [block for block in read_code(page_name) if marker in block]
    exec(code, namespace)
    return namespace


def test_documented_subscription_is_valid_and_its_signature_verifies(
    database, receiver, allow_private_sinks
):
    subscription = run_block("hub.md", "full_clean")["subscription"]
    subscription.endpoint = receiver.url
    send_test_events([subscription])
    [call] = receiver.calls["/"]
    request = SimpleNamespace(body=call.body, headers=call.headers)
    namespace = run_block("hub.md", "verify(", secret=subscription.secret, request=request)
    assert namespace["event"]["tenantid"] == "acme"


def test_documented_sink_writes_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sinks, "_registry", dict(sinks._registry))
    run_block("hub-sinks.md", "register_sink")
    subscription = Subscription(id=1, tenant_id="acme", sink="directory", endpoint=str(tmp_path))
    assert send_test_events([subscription]) == [sinks.Result("Written", delivered=True)]
    [path] = tmp_path.iterdir()
    assert json.loads(path.read_bytes())["tenantid"] == "acme"


def test_documented_token_creates_subscription(database, client):
    token = run_block("hub-api.md", "create_token")["token"]
    [command] = read_code("hub-api.md", "sh")
    response = client.post(
        "/v1/subscriptions",
        command.split("'")[1],
        content_type="application/json",
        headers={"Authorization": f"Bearer {token}"},
    )
    assert response.status_code == 201
