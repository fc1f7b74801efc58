"""The Amazon EventBridge sink.

PutEvents reports success for a bus that does not exist. So the bus is checked before sending, and
`verify_endpoint()` checks it again afterwards.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from time import monotonic
from typing import Any

from django.core.exceptions import ValidationError

from midaz_streaming.hub.sinks.aws import REGION_PATTERN, AwsSink
from midaz_streaming.hub.sinks.base import TIMEOUT_SECONDS, Message, Result

MAX_DETAIL_TYPE_LENGTH = 128
_CHECK_INTERVAL_SECONDS = 5
_NAME_PATTERN = r"[\w.-]{1,256}"

# When each (role, bus) was last found to exist.
_check_times: dict[tuple[str, str], float] = {}


class EventBridgeSink(AwsSink):
    """Puts events on an event bus."""

    needs_verification = True
    service_name = "events"
    endpoint_patterns = (
        re.compile(_NAME_PATTERN, re.ASCII),
        re.compile(
            rf"arn:aws[a-z-]*:events:{REGION_PATTERN}:[0-9]{{12}}:event-bus/{_NAME_PATTERN}",
            re.ASCII,
        ),
    )
    endpoint_hint = "An EventBridge endpoint must be the name or the ARN of an event bus."
    max_request_bytes = 999_999
    final_error_codes = (
        "InvalidArgument",
        "MalformedDetail",
        "NotAuthorizedForDetailTypeException",
        "NotAuthorizedForSourceException",
        "RedactionFailure",
        "ValidationException",
    )
    throttling_error_codes = ("ThrottlingException",)

    def check_endpoint(self, client: Any) -> None:
        if self._describe_bus(client) is None:
            message = f"The event bus {self.subscription.endpoint!a} does not exist."
            raise ValidationError({"endpoint": message})

    def verify_endpoint(self, since: datetime) -> bool:
        bus = self._describe_bus(self.get_client(TIMEOUT_SECONDS))
        # A bus that was created after `since` replaces one that was deleted.
        return bus is not None and bus.get("CreationTime", since) <= since

    def send_batch(self, client: Any, messages: Sequence[Message]) -> list[Result]:
        check_time = _check_times.get(self._cache_key)
        if check_time is None or monotonic() - check_time > _CHECK_INTERVAL_SECONDS:
            self.check_endpoint(client)
        entries = [
            {
                "EventBusName": self.subscription.endpoint,
                "Source": message.source,
                "DetailType": message.event_key,
                "Detail": message.body.decode(),
            }
            for message in messages
        ]
        outcomes = client.put_events(Entries=entries)["Entries"]
        if len(outcomes) != len(messages):
            return [Result("EventBridge did not answer for every entry")] * len(messages)
        return [self._build_result(outcome) for outcome in outcomes]

    def measure_message(self, message: Message) -> int:
        return len(message.source.encode()) + len(message.event_key.encode()) + len(message.body)

    def describe_violated_limit(self, message: Message) -> str:
        if len(message.event_key) > MAX_DETAIL_TYPE_LENGTH:
            return (
                f"The event key has {len(message.event_key)} characters, and EventBridge takes at "
                f"most {MAX_DETAIL_TYPE_LENGTH} as a DetailType"
            )
        return super().describe_violated_limit(message)

    @property
    def _cache_key(self) -> tuple[str, str]:
        return self.subscription.role_arn, self.subscription.endpoint

    def _describe_bus(self, client: Any) -> Any:
        """Return the bus's description, or `None` if it does not exist."""
        try:
            bus = client.describe_event_bus(Name=self.subscription.endpoint)
        except client.exceptions.ResourceNotFoundException:
            _check_times.pop(self._cache_key, None)
            return None
        _check_times[self._cache_key] = monotonic()
        return bus

    def _build_result(self, outcome: dict[str, str]) -> Result:
        if outcome.get("EventId") and not outcome.get("ErrorCode"):
            return Result("Accepted", delivered=True, status=200)
        return self.build_failure(outcome.get("ErrorCode"), outcome.get("ErrorMessage"))
