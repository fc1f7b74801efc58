"""The SQS and EventBridge sinks, on moto and on a stub for the errors that moto lacks."""

import json
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

import boto3
import pytest
from django.core.exceptions import ValidationError
from moto.server import ThreadedMotoServer

from midaz_streaming.hub import dispatcher
from midaz_streaming.hub.models import Delivery, Subscription
from midaz_streaming.hub.repository import replay_deliveries
from midaz_streaming.hub.sender import send_immediately
from midaz_streaming.hub.sinks import Message
from midaz_streaming.hub.sinks import aws as aws_sink
from tests.integration.hub.conftest import (
    MESSAGE,
    ApiClient,
    build_event,
    create_subscription,
    match_events,
    queue_deliveries,
    redirect_aws,
)
from tests.servers import find_free_port, wait_until

pytestmark = pytest.mark.slow


ROLE_ARN = "arn:aws:iam::111122223333:role/events"
ASSUME_ROLE_RESPONSE = (
    b"<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ROLEKEY</AccessKeyId>"
    b"<SecretAccessKey>dummy</SecretAccessKey><SessionToken>dummy</SessionToken>"
    b"</Credentials></AssumeRoleResult></AssumeRoleResponse>"
)


@pytest.fixture(scope="module")
def moto_url():
    server = ThreadedMotoServer("127.0.0.1", port := find_free_port(), verbose=False)
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture
def aws(moto_url, monkeypatch):
    return redirect_aws(monkeypatch, moto_url)


def subscribe_bus(bus):
    return create_subscription(bus, sink="eventbridge")


def receive_messages(sqs, queue_url):
    received = []
    while messages := sqs.receive_message(
        QueueUrl=queue_url, MaxNumberOfMessages=10, MessageSystemAttributeNames=["All"]
    ).get("Messages"):
        received += messages
        for message in messages:
            sqs.delete_message(QueueUrl=queue_url, ReceiptHandle=message["ReceiptHandle"])
    return received


def test_eventbridge_rule_routes_events_to_queue(hub, aws):
    events, sqs = (boto3.Session().client(name) for name in ("events", "sqs"))
    events.create_event_bus(Name="customer")
    queue_url = sqs.create_queue(QueueName="queue_url")["QueueUrl"]
    arn = sqs.get_queue_attributes(QueueUrl=queue_url, AttributeNames=["QueueArn"])["Attributes"][
        "QueueArn"
    ]
    events.put_rule(
        Name="posted",
        EventBusName="customer",
        EventPattern=json.dumps({"detail-type": ["transaction.posted"]}),
    )
    events.put_targets(
        Rule="posted", EventBusName="customer", Targets=[{"Id": "queue", "Arn": arn}]
    )
    subscribe_bus("customer")
    huge = hub.build_record("huge", {"pad": "x" * 1_040_000}, subject="huge")
    hub.write_records(
        huge,
        *(hub.build_record(number, {"n": number}) for number in range(25)),
        hub.build_record("fee", key="fee_charge.applied"),
    )
    hub.run_until_idle(**aws)
    bus_events = [json.loads(message["Body"]) for message in receive_messages(sqs, queue_url)]
    assert sorted(item["detail"]["data"]["n"] for item in bus_events) == list(range(25))
    assert {(item["source"], item["detail"]["specversion"]) for item in bus_events} == {
        (hub.producer.source, "1.0")
    }
    failed = Delivery.objects.get(delivered=False)
    assert (failed.event_id, failed.state, failed.last_error[:9]) == ("huge", "failed", "Too large")


@pytest.fixture
def stub_eventbridge(receiver, monkeypatch):
    """Stubs EventBridge with a function that takes the event ids of item PutEvents request."""
    redirect_aws(monkeypatch, receiver.url)

    def install_stub(build_response):
        def handle_request(call):
            ids = [json.loads(item["Detail"])["id"] for item in call.event.get("Entries", [])]
            if ids:
                requests.append(ids)
            status, document = build_response(ids) if ids else (200, {})
            return status, {}, json.dumps(document).encode()

        requests, receiver.responders["/"] = [], handle_request
        return requests

    return install_stub


def build_put_response(ids, errors):
    return 200, {
        "Entries": [
            {"ErrorCode": errors[item], "ErrorMessage": "Why."}
            if item in errors
            else {"EventId": "1"}
            for item in ids
        ]
    }


def test_only_failed_entries_are_retried(stub_eventbridge, start_sending):
    requests = stub_eventbridge(
        lambda ids: build_put_response(
            ids, dict.fromkeys(ids[2::5] * (len(requests) == 1), "InternalFailure")
        )
    )
    queue_deliveries(subscribe_bus("customer"), 35)
    start_sending()
    wait_until(lambda: not Delivery.objects.filter(delivered=False))
    assert max(map(len, requests)) == 10
    assert sorted(item for request in requests for item in request) == sorted(
        [*(f"e{number}" for number in range(35)), requests[0][2], requests[0][7]]
    )


def test_event_error_is_final_and_bus_error_is_retried(stub_eventbridge, start_sending):
    errors = {
        "e0": "MalformedDetail",
        "e1": "NotAuthorizedForDetailTypeException",
        "e2": "AccessDeniedException",
        "e3": "ThrottlingException",
    }
    stub_eventbridge(lambda ids: build_put_response(ids, errors))
    queue_deliveries(subscribe_bus("customer"), 5)
    start_sending()
    wait_until(lambda: not Delivery.objects.filter(attempts=0))
    assert [(item.state, item.last_error) for item in Delivery.objects.order_by("id")] == [
        ("failed", "MalformedDetail: Why."),
        ("failed", "NotAuthorizedForDetailTypeException: Why."),
        ("pending", "AccessDeniedException: Why."),
        ("pending", "ThrottlingException: Why."),
        ("delivered", "Accepted"),
    ]
    assert Subscription.objects.get().paused_until


def test_entry_that_invalidates_request_fails_alone(stub_eventbridge, start_sending):
    refusal = 400, {"__type": "ValidationException", "message": "Too big."}
    stub_eventbridge(lambda ids: refusal if "e3" in ids else build_put_response(ids, {}))
    queue_deliveries(subscribe_bus("customer"), 10)
    start_sending()
    wait_until(lambda: not Delivery.objects.exclude(due=None))
    failed = Delivery.objects.get(delivered=False)
    assert (failed.event_id, failed.last_error) == ("e3", "ValidationException: Too big.")


def test_event_key_over_128_characters_is_refused_without_request(stub_eventbridge, start_sending):
    requests, subscription = (
        stub_eventbridge(lambda ids: build_put_response(ids, {})),
        subscribe_bus("customer"),
    )
    for length in (128, 129, 127):
        body = json.dumps({"id": length}).encode()
        queue_deliveries(subscription, event_key="a.".ljust(length, "b"), body=body)
    start_sending()
    wait_until(lambda: not Delivery.objects.exclude(due=None))
    assert sorted(item for request in requests for item in request) == [127, 128]
    failed = Delivery.objects.get(delivered=False)
    assert "has 129 characters" in failed.last_error and "at most 128" in failed.last_error


def test_batch_stays_under_request_size_limit():
    messages = [
        Message(0, 0, "ledger", "id", "a.b", b"x" * size)
        for size in (400_000, 400_000, 400_000, 1_000_000, 5)
    ]
    sink = Subscription(sink="eventbridge").get_sink()
    assert [len(sink.select_batch(messages[index:])) for index in (0, 2, 4)] == [2, 1, 1]
    assert sink.describe_violated_limit(messages[3]).startswith("Too large")


def test_missing_bus_is_reported_and_deliveries_are_kept(aws, start_sending):
    subscription = subscribe_bus("nowhere")
    with pytest.raises(ValidationError, match="'nowhere' does not exist"):
        subscription.full_clean()
    [result] = send_immediately([(subscription, MESSAGE)])
    assert "does not exist" in result.text
    queue_deliveries(subscription)
    start_sending()
    wait_until(lambda: Delivery.objects.filter(last_error__contains="does not exist"))
    assert Delivery.objects.get().state == "pending"


def test_url_is_refused_as_bus_name(aws, database):
    subscription = subscribe_bus("https://example.com/t0ken")
    with pytest.raises(ValidationError, match="the name or the ARN"):
        subscription.full_clean()
    assert "t0ken" not in str(subscription)


def test_events_accepted_after_bus_deletion_are_queued_again(receiver, start_sending, monkeypatch):
    """AWS accepts events for a deleted bus, which moto does not, so a stub models it."""
    redirect_aws(monkeypatch, receiver.url)
    monkeypatch.setattr(dispatcher, "VERIFY_INTERVAL_SECONDS", 0.2)
    arrived_ids = []
    bus = {"exists": True}

    def handle_request(call):
        if "Entries" not in call.event:
            if bus["exists"]:
                return 200, {}, b"{}"
            return 400, {}, b'{"__type": "ResourceNotFoundException"}'
        ids = [json.loads(entry["Detail"])["id"] for entry in call.event["Entries"]]
        if ids == ["lost"] and "deleted" not in bus:
            bus.update(exists=False, deleted=True)
        if bus["exists"]:
            arrived_ids.extend(ids)
        return 200, {}, json.dumps(build_put_response(ids, {})[1]).encode()

    receiver.responders["/"] = handle_request
    subscription = subscribe_bus("customer")
    match_events(build_event("before"))
    start_sending()
    wait_until(
        lambda: Delivery.objects.get().delivered and not Subscription.objects.get().unverified_since
    )
    match_events(build_event("lost"))
    wait_until(
        Delivery.objects.filter(event_id="lost", last_error__contains="does not exist").exists
    )
    bus["exists"] = True
    subscription.resume()
    wait_until(lambda: arrived_ids == ["before", "lost"])


def test_recreated_bus_fails_verification(aws):
    boto3.Session().client("events").create_event_bus(Name="recreated")
    sink = Subscription(sink="eventbridge", endpoint="recreated").get_sink()
    assert not sink.verify_endpoint(datetime.now(UTC) - timedelta(minutes=1))
    assert sink.verify_endpoint(datetime.now(UTC) + timedelta(seconds=1))


def create_role_session():
    """Return a session in the role's account, which moto keeps apart from the default one."""
    response = boto3.Session().client("sts").assume_role(RoleArn=ROLE_ARN, RoleSessionName="test")
    credentials = response["Credentials"]
    return boto3.Session(
        credentials["AccessKeyId"], credentials["SecretAccessKey"], credentials["SessionToken"]
    )


def test_sqs_groups_fifo_messages_by_ordering_key_as_assumed_role(aws, start_sending):
    role_session = create_role_session()
    role_session.client("events").create_event_bus(Name="role-only")
    role_sqs, own_sqs = role_session.client("sqs"), boto3.Session().client("sqs")
    fifo_url = role_sqs.create_queue(QueueName="events.fifo", Attributes={"FifoQueue": "true"})[
        "QueueUrl"
    ]
    standard_url = own_sqs.create_queue(QueueName="standard")["QueueUrl"]
    for sink, endpoint in (("sqs", "events.fifo"), ("eventbridge", "role-only")):
        with pytest.raises(ValidationError, match="does not exist"):
            Subscription(
                tenant_id="a", event_types=["*"], sink=sink, endpoint=endpoint
            ).full_clean()
    for subscription in (
        create_subscription(
            "arn:aws:sqs:us-east-1:111122223333:events.fifo", sink="sqs", role_arn=ROLE_ARN
        ),
        create_subscription("role-only", sink="eventbridge", role_arn=ROLE_ARN),
        create_subscription(
            "https://sqs.us-east-1.amazonaws.com/123456789012/standard", sink="sqs"
        ),
    ):
        subscription.full_clean()
    data = {"text": "Pão \uffff"}
    match_events(*(build_event(index, data=data, subject=f"s{index % 3}") for index in range(12)))
    start_sending()
    wait_until(lambda: Delivery.objects.filter(delivered=True).count() == 36)
    groups = defaultdict(list)
    for message in receive_messages(role_sqs, fifo_url):
        event = json.loads(message["Body"])
        assert event["data"] == data and "\uffff" not in message["Body"]
        groups[message["Attributes"]["MessageGroupId"]].append(int(event["id"]))
    assert sorted(groups.values()) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]
    assert len(receive_messages(own_sqs, standard_url)) == 12


def test_replay_to_fifo_queue_is_not_deduplicated(aws, start_sending):
    sqs = boto3.Session().client("sqs")
    url = sqs.create_queue(QueueName="replays.fifo", Attributes={"FifoQueue": "true"})["QueueUrl"]
    create_subscription("replays.fifo", sink="sqs")
    match_events(build_event(1))
    start_sending()
    wait_until(Delivery.objects.filter(attempts=1, due=None).exists)
    replay_deliveries(Delivery.objects.all())
    wait_until(Delivery.objects.filter(attempts=2, due=None).exists)
    assert len(receive_messages(sqs, url)) == 2


def test_failed_sqs_entry_blocks_only_its_ordering_key(receiver, start_sending, monkeypatch):
    redirect_aws(monkeypatch, receiver.url)
    errors = {"a1": "InternalError", "b1": "InvalidMessageContents"}
    requests = []

    def handle_request(call):
        if "Entries" not in call.event:
            return 200, {}, b'{"QueueUrl": "https://sqs.us-east-1.amazonaws.com/123456789012/q"}'
        ids = {
            entry["Id"]: json.loads(entry["MessageBody"])["id"] for entry in call.event["Entries"]
        }
        requests.append(list(ids.values()))
        response = {"Successful": [], "Failed": []}
        for entry_id, event_id in reversed(ids.items()):
            if event_id in errors:
                response["Failed"].append({"Id": entry_id, "Code": errors[event_id]})
            else:
                response["Successful"].append({"Id": entry_id})
        return 200, {}, json.dumps(response).encode()

    receiver.responders["/"] = handle_request
    create_subscription("q", sink="sqs")
    match_events(
        *(build_event(name, subject=name[0]) for name in ("a1", "a2", "b1", "b2", "c1", "c2"))
    )
    start_sending()
    wait_until(lambda: Delivery.objects.filter(delivered=True).count() == 2)
    assert requests[:2] == [["a1", "b1", "c1"], ["c2"]]
    states = [row.state for row in Delivery.objects.order_by("id")]
    assert states == ["pending", "pending", "failed", "pending", "delivered", "delivered"]
    errors.clear()
    wait_until(lambda: Delivery.objects.filter(delivered=True).count() == 4)
    assert Delivery.objects.get(event_id="b2").attempts == 0


def test_customer_needs_role_that_requires_their_external_id(
    database, client, receiver, monkeypatch
):
    redirect_aws(monkeypatch, receiver.url)
    api = ApiClient(client, "acme")
    external_id = api.send_request("GET", "tenant")["aws_external_id"]
    assert external_id != aws_sink.compute_external_id("ACME")
    access_keys = []

    def handle_request(call):
        if call.body.startswith(b"{"):
            access_keys.append(call.headers["Authorization"].split("=")[1].split("/")[0])
            return 200, {}, b'{"QueueUrl": "unused"}'
        query = parse_qs(call.body.decode())
        if query["RoleArn"] != [f"{ROLE_ARN}-open"] and query["ExternalId"] != [external_id]:
            return (
                403,
                {},
                b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>",
            )
        return 200, {}, ASSUME_ROLE_RESPONSE

    receiver.responders["/"] = handle_request
    for sink in ("sqs", "eventbridge"):
        body = {"event_types": ["*"], "sink": sink, "endpoint": "payroll"}
        for role_arn, expected_text in (("", "Give the ARN"), (f"{ROLE_ARN}-open", "accepts any")):
            error = api.send_request(
                "POST", "subscriptions", body | {"role_arn": role_arn}, status=422
            )
            assert expected_text in error["errors"]["role_arn"][0]
        body["role_arn"] = ROLE_ARN
        ApiClient(client, "other").send_request("POST", "subscriptions", body, status=422)
        created = api.send_request("POST", "subscriptions", body, status=201)
        api.send_request("PATCH", f"subscriptions/{created['id']}", {"role_arn": ""}, status=422)
    operator_made = create_subscription("shared", "acme", sink="sqs")
    api.send_request(
        "PATCH", f"subscriptions/{operator_made.pk}", {"endpoint": "payroll"}, status=422
    )
    assert access_keys == ["ROLEKEY", "ROLEKEY"]
