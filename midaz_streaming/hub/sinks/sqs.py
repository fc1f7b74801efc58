"""The Amazon SQS sink, for standard and FIFO queues."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from django.core.exceptions import ValidationError

from midaz_streaming.hub.sinks.aws import REGION_PATTERN, AwsSink
from midaz_streaming.hub.sinks.base import Message, Result

_NAME_PATTERN = r"(?P<name>[\w-]{1,80}|[\w-]{1,75}\.fifo)"
_ACCOUNT_PATTERN = r"(?P<account>[0-9]{12})"


class SqsSink(AwsSink):
    """Sends events to a queue. A URL is only parsed, and is never connected to."""

    service_name = "sqs"
    endpoint_patterns = (
        re.compile(_NAME_PATTERN, re.ASCII),
        re.compile(
            rf"arn:aws[a-z-]*:sqs:{REGION_PATTERN}:{_ACCOUNT_PATTERN}:{_NAME_PATTERN}", re.ASCII
        ),
        re.compile(
            rf"https://sqs\.{REGION_PATTERN}\.amazonaws\.com(?:\.cn)?/{_ACCOUNT_PATTERN}/{_NAME_PATTERN}",
            re.ASCII,
        ),
    )
    endpoint_hint = "An SQS endpoint must be the name, the ARN or the amazonaws.com URL of a queue."
    max_request_bytes = 1_048_576
    # SQS answers some errors under the code of its older query protocol.
    final_error_codes = (
        "AWS.SimpleQueueService.BatchRequestTooLong",
        "BatchRequestTooLong",
        "InvalidMessageContents",
        "InvalidParameterValue",
    )
    throttling_error_codes = (
        "KMS.ThrottlingException",
        "KmsThrottled",
        "RequestThrottled",
        "ThrottlingException",
    )

    def check_endpoint(self, client: Any) -> None:
        self._resolve_url(_request_queue_url, client)

    def send_batch(self, client: Any, messages: Sequence[Message]) -> list[Result]:
        entries = [self._build_entry(index, message) for index, message in enumerate(messages)]
        response = client.send_message_batch(
            QueueUrl=self._resolve_url(_get_cached_queue_url, client), Entries=entries
        )
        # The response lists the entries in no defined order.
        results = [Result("SQS did not answer for this entry")] * len(messages)
        for success in response.get("Successful", ()):
            results[int(success["Id"])] = Result("Accepted", delivered=True, status=200)
        for failure in response.get("Failed", ()):
            results[int(failure["Id"])] = self.build_failure(
                failure["Code"], failure.get("Message")
            )
        return results

    def measure_message(self, message: Message) -> int:
        return len(_escape_body(message.body))

    def _build_entry(self, index: int, message: Message) -> dict[str, str]:
        entry = {"Id": str(index), "MessageBody": _escape_body(message.body).decode()}
        if self.subscription.endpoint.endswith(".fifo"):
            entry["MessageGroupId"] = str(message.ordering_key or message.message_id)
            # SQS drops a repeated id for five minutes, which must not affect a replay.
            attempt_id = f"{message.message_id}-{message.id}-{message.attempts}"
            entry["MessageDeduplicationId"] = attempt_id
        return entry

    def _resolve_url(self, get_url: Any, client: Any) -> str:
        parts = self.parse_endpoint()
        try:
            return str(get_url(client, parts["name"], parts.get("account")))
        except client.exceptions.QueueDoesNotExist:
            message = f"The queue {parts['name']!a} does not exist, or may not be accessed."
            raise ValidationError({"endpoint": message}) from None


def _request_queue_url(client: Any, name: str, account: str | None) -> Any:
    owner = {"QueueOwnerAWSAccountId": account} if account else {}
    return client.get_queue_url(QueueName=name, **owner)["QueueUrl"]


_get_cached_queue_url = lru_cache(maxsize=256)(_request_queue_url)


def _escape_body(body: bytes) -> bytes:
    """Escape the two characters that JSON allows in a string and SQS does not."""
    return body.replace("\ufffe".encode(), rb"\ufffe").replace("\uffff".encode(), rb"\uffff")
