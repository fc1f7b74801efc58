"""Connects the hub to the system checks, the dead-letter tools and `streaming_status`."""

from django.core import checks

from midaz_streaming.conf import conf
from midaz_streaming.consumer.groups import group_factories
from midaz_streaming.hub import encryption
from midaz_streaming.ops.extensions import StatusExtension, status_extensions
from midaz_streaming.orm.callers import is_under_management_command
lazy from midaz_streaming.hub.matching import build_consumer_group
lazy from midaz_streaming.hub.status import find_problems


def configure_hub() -> None:
    """Register the hub's extensions, and refuse to start without an encryption key."""
    checks.register(encryption.check_keys, "midaz_streaming")
    # The lambdas defer the imports.
    group_factories["hub"] = lambda: build_consumer_group()
    status_extensions["hub"] = StatusExtension(lambda: conf.hub_group, lambda: find_problems())
    # Application servers do not run system checks.
    if not is_under_management_command():
        encryption.get_cipher()
