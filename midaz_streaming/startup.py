"""Start-up: validates the settings, and enables or disables capture to match them.

Imports that only an enabled app needs are lazy, so that a disabled one starts quickly.
"""

from contextlib import suppress
from typing import Any

from django.core import signals
from django.core.checks import Tags, register
from django.core.exceptions import ImproperlyConfigured
from django.db.backends.signals import connection_created
from django.utils.module_loading import autodiscover_modules

from midaz_streaming import checks, contrib
from midaz_streaming.conf import PREFIX, Conf, conf
from midaz_streaming.mapping.declarations import declared_late, list_tracked_models
from midaz_streaming.orm.callers import is_under_management_command
lazy from midaz_streaming import telemetry
lazy from midaz_streaming.audit.importer import attach_background_import
lazy from midaz_streaming.backends import uses_outbox
lazy from midaz_streaming.capture import drafts, receivers
lazy from midaz_streaming.capture.unit_of_work import finish_request, start_request
lazy from midaz_streaming.mapping.registry import clear_mapping_caches
lazy from midaz_streaming.ops import backlog
lazy from midaz_streaming.orm import writes
lazy from midaz_streaming.orm.connections import list_initialized_connections
lazy from midaz_streaming.orm.sqlite import register_sqlite_lock
lazy from midaz_streaming.orm.write_guard import guard_tables
lazy from midaz_streaming.outbox import process, table

_has_enabled_capture = False


def initialize_app() -> None:
    """Register the checks, import each app's `streaming` module, and apply the settings."""
    register(checks.check_settings, "midaz_streaming")
    register(checks.check_databases, Tags.database)
    signals.setting_changed.connect(reconfigure)
    declared_late.connect(reconfigure)
    contrib.install_integrations(contrib.GENERAL_INTEGRATIONS)
    autodiscover_modules("streaming")
    configure()
    # Application servers and workers don't run system checks. A management command either reports
    # them or doesn't need them.
    if conf.startup_error and not is_under_management_command():
        conf.require_valid_configuration()


def configure() -> None:
    """Apply the settings. If they are invalid, writes to tracked models raise the error."""
    conf.startup_error = " ".join(
        f"{error.id}: {error.msg} {error.hint}" for error in checks.find_startup_errors()
    )
    if conf.startup_error:
        with suppress(ImproperlyConfigured):  # The error may be that a model can't be found.
            guard_tables(tracked.model for tracked in list_tracked_models())
    elif conf.enabled:
        _enable_capture()


def reconfigure(setting: str = PREFIX, enter: bool = True, **_: Any) -> None:
    """Apply the settings again, after `override_settings` or a late call of `track()`."""
    if not setting.startswith(PREFIX):
        return
    if _has_enabled_capture:
        _disable_capture()
    if setting == f"{PREFIX}BACKEND":
        Conf.backend_overrides += 1 if enter else -1
    clear_mapping_caches()
    conf.reset()
    configure()


def _enable_capture() -> None:
    global _has_enabled_capture
    _has_enabled_capture = True
    table.cache_router_decisions()
    receivers.start_capture()
    # A relay's connection would block the drop, and then reconnect to the real database.
    writes.run_before_test_database_drop(_close_test_relays)
    process.relay_created.connect(drafts.attach_finalizer)
    process.flushing.connect(drafts.end_units_of_work)
    signals.request_started.connect(start_request)
    signals.request_finished.connect(finish_request)
    contrib.install_integrations(contrib.CAPTURE_INTEGRATIONS)
    if uses_outbox():
        signals.request_started.connect(process.start_polling)
        process.relay_created.connect(attach_background_import)
        connection_created.connect(register_sqlite_lock)
        for connection in list_initialized_connections():
            register_sqlite_lock(connection)
        if telemetry.AVAILABLE:
            backlog.export_gauges()


def _disable_capture() -> None:
    process.close_relays(timeout=2)
    receivers.stop_capture()
    signals.request_started.disconnect(process.start_polling)
    connection_created.disconnect(register_sqlite_lock)


def _close_test_relays() -> None:
    process.close_relays(timeout=1)
