import asyncio
import json
import os
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
from django.contrib.auth.models import User
from django.db import transaction

from midaz_streaming.contract.decode import decode_record
from midaz_streaming.hub.dispatcher import Dispatcher
from midaz_streaming.hub.matching import Matcher
from midaz_streaming.hub.models import ApiKey, Delivery, Subscription
from midaz_streaming.hub.sinks import Message, aws, eventbridge
from tests import wire
from tests.conftest import Stream

DATABASES = ("postgresql", "sqlite", "mariadb", "mysql")
SUBSCRIPTIONS_URL = "/admin/midaz_streaming_hub/subscription/"
DELIVERIES_URL = "/admin/midaz_streaming_hub/delivery/"
MESSAGE = Message(0, 0, "ledger", "e1", "transaction.posted", b"{}")


class ReceivedRequest(NamedTuple):
    received_at: float
    headers: dict
    body: bytes

    @property
    def event(self):
        return json.loads(self.body)


class Receiver(ThreadingHTTPServer):
    """Records requests by path. `responders[path]` returns a status, headers and a body."""

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = defaultdict(list)
        self.responders = {}
        self.closing = threading.Event()

    def handle_error(self, *_):
        pass  # A killed hub resets its connections.

    def set_response(self, path, status, headers=None, body=b""):
        self.responders[path] = lambda _: (status, headers or {}, body)

    def list_event_ids(self, path):
        return [call.event["id"] for call in self.calls[path]]


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        call = ReceivedRequest(time.monotonic(), dict(self.headers), self.rfile.read(length))
        if len(call.body) == length:
            self.server.calls[self.path].append(call)
        responder = self.server.responders.get(self.path, lambda _: (204, {}, b""))
        status, headers, body = responder(call)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def run_receiver(tls_context=None):
    with Receiver() as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def receiver():
    with run_receiver() as server:
        yield server


@pytest.fixture
def allow_private_sinks(configure):
    configure(STREAMING_HUB_ALLOW_PRIVATE_SINKS=True)


def get_time_ms(offset_seconds=0):
    return int((time.time() + offset_seconds) * 1000)


def create_subscription(endpoint, tenant_id="default", event_types=("*",), **fields):
    return Subscription.objects.create(
        tenant_id=tenant_id, event_types=list(event_types), endpoint=endpoint, **fields
    )


def queue_deliveries(subscription, count=1, **fields):
    """Insert due deliveries that have no ordering key, and return the last."""
    defaults = {
        "subscription": subscription,
        "created": get_time_ms(),
        "due": get_time_ms(),
        "source": "ledger",
        "event_key": "transaction.posted",
    }
    Delivery.objects.bulk_create(
        Delivery(**defaults | {"event_id": f"e{index}", "body": b'{"id": "e%d"}' % index} | fields)
        for index in range(count)
    )
    return subscription.deliveries.latest("id")


def build_event(event_id, key="transaction.posted", data=None, **attributes):
    record = wire.build_midaz_record("ledger", key, event_id, data, **attributes)
    return decode_record(record["headers"], record["value"], record["topic"], None)


def match_events(*events):
    """Store the deliveries of `events`, as a hub does when it reads them."""
    with transaction.atomic():
        Matcher("default")(list(events))


@contextmanager
def run_dispatcher():
    stop = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(asyncio.run, Dispatcher("default", stop).run())
        try:
            yield
        finally:
            stop.set()
            future.result()


@pytest.fixture
def start_sending(database, receiver, configure):
    """Starts a hub's dispatcher in this process, which needs no broker."""
    configure(STREAMING_HUB_ALLOW_PRIVATE_SINKS=True)
    with ExitStack() as stack:
        yield lambda: stack.enter_context(run_dispatcher())
        receiver.closing.set()


@pytest.fixture
def superuser_client(database, client):
    client.force_login(User.objects.create_superuser("root"))
    return client


def list_messages(response):
    return [(message.level_tag, str(message)) for message in response.context["messages"]]


def run_action(client, url, action, *rows, **fields):
    data = {"action": action, "_selected_action": [row.pk for row in rows], **fields}
    return list_messages(client.post(url, data, follow=True))


def redirect_aws(monkeypatch, url):
    """Send every AWS request to `url`, with dummy keys, and return the environment for that."""
    env = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    for cached in (aws._get_session, aws._get_default_client, aws._get_role_client):
        cached.cache_clear()
    eventbridge._check_times.clear()
    return env


class ApiClient:
    """Calls the customers' API with a new token of one tenant."""

    def __init__(self, client, tenant_id):
        self._client = client
        self.headers = {
            "Authorization": f"Bearer {ApiKey.objects.create_token(tenant_id=tenant_id)}"
        }

    def send_request(self, method, path, body=None, *, status=200):
        content = "" if body is None else json.dumps(body)
        response = self._client.generic(
            method, f"/v1/{path}", content, "application/json", headers=self.headers
        )
        assert response.status_code == status, response.text
        return response.json() if response.content else None


class Hub:
    """Runs `streaming_hub` processes on the topic of one producer."""

    def __init__(self, kafka, stream, processes, receiver):
        self.kafka = kafka
        self.processes = processes
        self.receiver = receiver
        self.producer = Stream(kafka)
        kafka.create_topic(self.producer.topic, 4)
        self.settings = {
            "STREAMING_ENABLED": "false",
            "STREAMING_BROKERS": kafka.address,
            "STREAMING_CONSUMER_GROUP": stream.source,
            "STREAMING_CONSUMER_APPS": self.producer.source,
            "STREAMING_HUB_ALLOW_PRIVATE_SINKS": "true",
        }
        processes.env |= self.settings

    def create_subscription(self, path, *arguments, **fields):
        return create_subscription(self.receiver.url + path, *arguments, **fields)

    def build_record(self, event_id, data=None, key="transaction.posted", **attributes):
        return wire.build_midaz_record(self.producer.source, key, event_id, data, **attributes)

    def write_records(self, *records):
        wire.write_records(self.kafka.address, records)

    def start_process(self, *arguments, **env):
        return self.processes.start_command("streaming_hub", *arguments, **env)

    def run_until_idle(self, **env):
        return self.start_process("--idle-exit", "1.5", **env).wait_for_exit()


@pytest.fixture
def hub(kafka, stream, processes, receiver):
    return Hub(kafka, stream, processes, receiver)
