"""The interface through which an optional app adds its own checks to `streaming_status`."""

from collections.abc import Callable
from typing import NamedTuple

from midaz_streaming.ops.problems import Problem as Problem


class StatusExtension(NamedTuple):
    """An app's contribution to the status report.

    Args:
        get_consumer_group: Returns the app's Kafka consumer group, whose lag is reported.
        find_problems: Runs on its own thread, under the report's deadline.
    """

    get_consumer_group: Callable[[], str]
    find_problems: Callable[[], list[Problem]]


status_extensions: dict[str, StatusExtension] = {}
