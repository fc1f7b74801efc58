"""The helpers of `midaz_streaming.testing` as pytest fixtures, loaded through an entry point."""

from collections.abc import Callable, Iterator
from typing import Any

import pytest

# Lazy, because pytest loads this plugin before Django is set up.
lazy from midaz_streaming import testing


@pytest.fixture
def published(db: None) -> Iterator[Any]:
    """The events that the test has published so far."""
    with testing.capture() as events:
        yield events


@pytest.fixture
def build_event() -> Callable[..., Any]:
    """The function `midaz_streaming.testing.build_event`."""
    return testing.build_event


@pytest.fixture
def deliver(db: None) -> Callable[[Any], bool]:
    """The function `midaz_streaming.testing.deliver`, with database access."""
    return testing.deliver


@pytest.fixture
def embedded_broker(settings: Any) -> Iterator[str]:
    """The address of a mock Kafka cluster, which `STREAMING_BROKERS` is set to."""
    # The `settings` fixture reverts these and the test's own changes in the right order.
    with testing.start_mock_cluster() as (address, cluster_settings):
        for name, value in cluster_settings.items():
            setattr(settings, name, value)
        yield address
