"""The consumer groups that write to this service's dead-letter topic."""

from collections.abc import Callable
from typing import NamedTuple

from midaz_streaming.conf import conf
from midaz_streaming.consumer.registry import HandlerRegistry, registry


class ConsumerGroup(NamedTuple):
    """A Kafka consumer group, its handlers, and the database alias of its inbox."""

    name: str
    registry: HandlerRegistry
    using: str | None = None


#: An app that runs a consumer group of its own, such as the hub, adds a factory in `ready()`.
group_factories: dict[str, Callable[[], ConsumerGroup]] = {}


def list_consumer_groups() -> list[ConsumerGroup]:
    """Return the group of the project's handlers, followed by those of `group_factories`."""
    project_group = ConsumerGroup(conf.consumer_group, registry)
    return [project_group, *(create_group() for create_group in group_factories.values())]
