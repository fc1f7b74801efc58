"""Everything that a run knows about published events: the logs, the outboxes and the topic."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

from django.db import connections

from midaz_streaming.audit.history import Entry, History, sort_entries
from midaz_streaming.audit.importer import Checkpoint, TopicImporter
from midaz_streaming.audit.plan import Plan
from midaz_streaming.audit.tables import RowIdentity, TrackedTable
from midaz_streaming.conf import conf
from midaz_streaming.contract import headers
from midaz_streaming.db.clock import build_time_sql
from midaz_streaming.db.sql import execute_sql
from midaz_streaming.kafka.reader import TopicReader


class EventSources:
    """Gives the entries of rows. Use it as a context manager; a worker process gets a copy."""

    def __init__(self, plan: Plan, *, has_topic: bool) -> None:
        self._aliases, self.has_topic = plan.outbox_aliases, has_topic
        self.has_unreachable_database = bool(plan.unreachable_aliases)
        # By the clock of `Entry.logged_at`.
        self.start_time = min(map(_read_database_time, self._aliases))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.reader.__exit__()

    def __getstate__(self) -> dict[str, object]:
        local_names = ("reader", "history", "importer")
        return {name: value for name, value in vars(self).items() if name not in local_names}

    @cached_property
    def reader(self) -> TopicReader:
        return TopicReader(headers.get_topic_name(conf.source))

    @cached_property
    def history(self) -> History:
        return History(self._aliases)

    @cached_property
    def importer(self) -> TopicImporter:
        return TopicImporter(self._aliases)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.importer.checkpoint

    @property
    def may_lack_entries(self) -> bool:
        """Whether a process may deliver an event to the topic without writing its entry."""
        return self.has_topic and self.importer.is_required

    def complete_log(self, on_batch: Callable[[], object]) -> None:
        """Import the events that were delivered without an entry, if there can be any."""
        if self.may_lack_entries:
            self.importer.import_new_records(self.reader, on_batch)
        elif self.importer.is_required:
            self.importer.assume_unreadable_topic()

    def read_logged_entries(
        self, table: TrackedTable, identities: Sequence[RowIdentity]
    ) -> list[list[Entry]]:
        """Return the log entries of each row, in commit order."""
        entries = self.history.read_logs({identity.row_id for identity in identities})
        return self._assign_entries(table, identities, entries)

    def read_entries(
        self, table: TrackedTable, identities: Sequence[RowIdentity], *, import_topic: bool = False
    ) -> list[list[Entry]]:
        """Return the log entries and the outbox events of each row, in commit order.

        With `import_topic`, they include what an earlier version has just delivered.
        """
        if not identities:
            return []
        row_ids = {identity.row_id for identity in identities}
        entries = self.history.read_outboxes(row_ids)
        if import_topic and self.may_lack_entries:
            self.importer.import_new_records(self.reader, lambda: None)
        entries += self.history.read_logs(row_ids)
        return self._assign_entries(table, identities, entries)

    def _assign_entries(
        self, table: TrackedTable, identities: Sequence[RowIdentity], entries: list[Entry]
    ) -> list[list[Entry]]:
        entries_by_id = defaultdict(list)
        for entry in entries:
            entries_by_id[entry.row_id].append(entry)
        owns_entry, histories = table.owns_entry, []
        for identity in identities:
            own = [
                entry
                for entry in entries_by_id.get(identity.row_id, ())
                if owns_entry(entry, identity.tenant)
            ]
            histories.append(self._order_entries(own) if len(own) > 1 else own)
        return histories

    def _order_entries(self, entries: list[Entry]) -> list[Entry]:
        """Sort a row's entries, without those of another deployment that uses the same id."""
        own_tenants = {entry.tenant for entry in entries if not entry.is_imported}
        if own_tenants and self.checkpoint.complete_since is None:
            entries = [entry for entry in entries if entry.tenant in own_tenants]
        return sort_entries(entries)


def _read_database_time(alias: str) -> int:
    connection = connections[alias]
    return int(execute_sql(connection, f"SELECT {build_time_sql(connection)}")[0][0])
