"""The base class of the AWS sinks: clients, assumed roles, batching and errors."""

import asyncio
import re
import secrets
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache, lru_cache
from hashlib import sha256
from threading import Lock
from time import monotonic
from typing import Any, ClassVar

from django.core.exceptions import ValidationError
lazy import boto3
lazy from botocore.config import Config
lazy from botocore.exceptions import BotoCoreError, ClientError

from midaz_streaming.hub.sinks.base import (
    COOLDOWN_SECONDS,
    TIMEOUT_SECONDS,
    Message,
    Result,
    SendContext,
    Sink,
)
from midaz_streaming.redaction import describe_error, redact_credentials

# A region becomes a label of a host name, so it must not match another service's, such as "s3".
REGION_PATTERN = r"(?P<region>[a-z]{2,4}(?:-[a-z]+){1,2}-[0-9]{1,2})"
_ROLE_ARN = re.compile(r"arn:aws[a-z-]*:iam::[0-9]{12}:role/[\w+=,.@/-]{1,576}", re.ASCII)
_SESSION_NAME = "midaz-streaming-hub"
# An assumed role's credentials are valid for an hour.
_CREDENTIALS_REFRESH_SECONDS = 1800
_session_lock = Lock()  # A boto3 session is not thread-safe.


class AwsSink(Sink):
    """Sends batches through boto3, as the subscription's role if it has one."""

    fields = ("endpoint", "role_arn")
    max_batch_size = 10

    service_name: ClassVar[str]
    # The valid endpoints. A group named `region` selects the client's region.
    endpoint_patterns: ClassVar[tuple[re.Pattern[str], ...]]
    endpoint_hint: ClassVar[str]
    max_request_bytes: ClassVar[int]
    # The error codes that concern one message. Any other error concerns the endpoint.
    final_error_codes: ClassVar[tuple[str, ...]]
    throttling_error_codes: ClassVar[tuple[str, ...]]

    @abstractmethod
    def check_endpoint(self, client: Any) -> None:
        """Raise `ValidationError` or botocore's error unless the endpoint exists."""

    @abstractmethod
    def send_batch(self, client: Any, messages: Sequence[Message]) -> list[Result]:
        """Send `messages` in one request, and return one result for each."""

    @abstractmethod
    def measure_message(self, message: Message) -> int:
        """Return the bytes that `message` counts towards `max_request_bytes`."""

    def describe_violated_limit(self, message: Message) -> str:
        """Return why the service would refuse `message`, or ""."""
        size = self.measure_message(message)
        if size > self.max_request_bytes:
            return f"Too large: {size:,} bytes, and the limit is {self.max_request_bytes:,}"
        return ""

    def validate_subscription(self) -> None:
        try:
            self.check_endpoint(self.get_client(TIMEOUT_SECONDS))
        except (BotoCoreError, ClientError) as error:
            message = f"The endpoint could not be checked: {describe_error(error)}"
            raise ValidationError({"endpoint": message}) from None

    def validate_customer_access(self) -> None:
        """Require a role that only this tenant's external id can assume.

        Without a role the hub would use its own credentials. A role that accepts any external id
        may be the operator's, or another tenant's.
        """
        external_id = compute_external_id(self.subscription.tenant_id)
        requirement = f"whose trust policy requires the external id {external_id}"
        if not self.subscription.role_arn:
            raise ValidationError({"role_arn": f"Give the ARN of a role {requirement}."})
        self._validate_role_arn()
        region = self.parse_endpoint().get("region")
        try:
            _assume_role(self.subscription.role_arn, secrets.token_hex(16), region, TIMEOUT_SECONDS)
        except (BotoCoreError, ClientError) as error:
            if isinstance(error, ClientError) and get_error_code(error) == "AccessDenied":
                return
            message = f"The role could not be checked: {describe_error(error)}"
            raise ValidationError({"role_arn": message}) from None
        message = f"This role accepts any external id. Give one {requirement}."
        raise ValidationError({"role_arn": message})

    def redact_endpoint(self, endpoint: str) -> str:
        if any(pattern.fullmatch(endpoint) for pattern in self.endpoint_patterns):
            return endpoint
        return "an invalid endpoint"

    def parse_endpoint(self) -> dict[str, Any]:
        """Return the named groups of the pattern that matches the endpoint."""
        for pattern in self.endpoint_patterns:
            if match := pattern.fullmatch(self.subscription.endpoint):
                return match.groupdict()
        raise ValidationError({"endpoint": self.endpoint_hint})

    def get_client(self, timeout: float) -> Any:
        """Return a cached client for the endpoint's region and the subscription's role."""
        region = self.parse_endpoint().get("region")
        role_arn = self.subscription.role_arn
        if not role_arn:
            return _get_default_client(self.service_name, region, timeout)
        self._validate_role_arn()
        external_id = compute_external_id(self.subscription.tenant_id)
        period = int(monotonic() / _CREDENTIALS_REFRESH_SECONDS)
        return _get_role_client(self.service_name, region, timeout, role_arn, external_id, period)

    async def send_messages(
        self, messages: Sequence[Message], context: SendContext
    ) -> list[Result]:
        if violation := self.describe_violated_limit(messages[0]):
            return [Result(violation, final=True)]
        batch = self.select_batch(messages)
        return await asyncio.to_thread(self._send_or_report, batch, context.timeout)

    def select_batch(self, messages: Sequence[Message]) -> list[Message]:
        """Return the longest prefix of `messages` that fits in one request."""
        batch = []
        byte_count = 0
        for message in messages:
            byte_count += self.measure_message(message)
            if byte_count > self.max_request_bytes or self.describe_violated_limit(message):
                break
            batch.append(message)
        return batch

    def build_failure(self, code: str | None, description: str | None) -> Result:
        """Return the result for one of the service's error codes."""
        text = code or "Not accepted"
        if description:
            text += f": {description}"
        return Result(
            redact_credentials(text),
            final=code in self.final_error_codes,
            retry_after=COOLDOWN_SECONDS if code in self.throttling_error_codes else 0,
        )

    def _send_or_report(self, messages: Sequence[Message], timeout: float) -> list[Result]:
        try:
            return self.send_batch(self.get_client(timeout), messages)
        except ValidationError as error:
            result = Result(error.messages[0])
        except BotoCoreError as error:
            result = Result(describe_error(error))
        except ClientError as error:
            result = self.build_failure(
                get_error_code(error), error.response["Error"].get("Message")
            )
            result = result._replace(status=error.response["ResponseMetadata"]["HTTPStatusCode"])
        if result.final and len(messages) > 1:  # One invalid entry fails the whole request.
            return [self._send_or_report([message], timeout)[0] for message in messages]
        return [result] * len(messages)

    def _validate_role_arn(self) -> None:
        if not _ROLE_ARN.fullmatch(self.subscription.role_arn):
            message = "Give a role's ARN, such as arn:aws:iam::123456789012:role/events."
            raise ValidationError({"role_arn": message})


def compute_external_id(tenant_id: str) -> str:
    """Return the `sts:ExternalId` with which the hub assumes the roles of `tenant_id`."""
    return f"midaz-{sha256(tenant_id.encode()).hexdigest()[:32]}"


def get_error_code(error: Any) -> str:
    """Return the error code of a `ClientError`."""
    return str(error.response["Error"].get("Code") or "")


@cache
def _get_session() -> Any:
    return boto3.Session()


def _create_client(
    service_name: str, region: str | None, timeout: float, **credentials: str
) -> Any:
    config = Config(
        connect_timeout=timeout / 3, read_timeout=timeout, retries={"total_max_attempts": 1}
    )
    with _session_lock:
        return _get_session().client(service_name, region, config=config, **credentials)


_get_default_client = lru_cache(maxsize=64)(_create_client)


@lru_cache(maxsize=256)
def _get_role_client(
    service_name: str,
    region: str | None,
    timeout: float,
    role_arn: str,
    external_id: str,
    period: int,  # Only part of the cache key.
) -> Any:
    credentials = _assume_role(role_arn, external_id, region, timeout)
    return _create_client(
        service_name,
        region,
        timeout,
        aws_access_key_id=credentials["AccessKeyId"],
        aws_secret_access_key=credentials["SecretAccessKey"],
        aws_session_token=credentials["SessionToken"],
    )


def _assume_role(role_arn: str, external_id: str, region: str | None, timeout: float) -> Any:
    response = _get_default_client("sts", region, timeout).assume_role(
        RoleArn=role_arn, RoleSessionName=_SESSION_NAME, ExternalId=external_id
    )
    return response["Credentials"]
