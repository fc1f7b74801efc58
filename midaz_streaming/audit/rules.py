"""Decides what a row's state and its entries imply. Nothing here reads or writes a database."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise

import msgspec

from midaz_streaming.audit.history import Entry
from midaz_streaming.audit.report import Finding
from midaz_streaming.contract import headers, lifecycle
from midaz_streaming.mapping.base import ModelMapping, RowSnapshot
from midaz_streaming.mapping.declarations import CREATED, DELETED, UPDATED
from midaz_streaming.mapping.digests import get_digester, get_transaction_digester
from midaz_streaming.mapping.entities import is_live

# Given a row and an event key, returns the digest of the payload that the row gives now, or
# `None` if the payload can't be built.
type DigestFunction = Callable[[RowSnapshot, str], bytes | None]

get_major_version = lru_cache(maxsize=64)(headers.get_major_version)


class Comparison(msgspec.Struct, frozen=True, gc=False):
    """The result of comparing a row with its entries."""

    finding: Finding | None = None
    # The keys of the new events that correct the difference, in the order of publishing.
    event_keys: Sequence[str] = ()
    # Whether the row's last event was built under an earlier mapping.
    is_outdated: bool = False


AGREES = Comparison()
UNKNOWN = Comparison(Finding.UNKNOWN)
_OUTDATED = Comparison(is_outdated=True)


class TransactionRule:
    """A transaction agrees with its last event if both have the same status and amounts."""

    def __init__(self, mapping: ModelMapping) -> None:
        self._mapping = mapping
        self.event_keys = set(lifecycle.STATUS_AFTER)
        self._digester = get_transaction_digester()

    def compare_row(
        self,
        row: RowSnapshot | None,
        entries: list[Entry],
        get_digest: DigestFunction,
        *,
        is_complete: bool = True,
    ) -> Comparison:
        """Compare a row, or `None` for one that is gone, with its entries in commit order.

        Unless `is_complete`, the row may have had earlier events than `entries`.
        """
        if row is None:
            is_published = any(entry.is_published for entry in entries)
            return Comparison(Finding.ORPHAN) if is_published else AGREES
        if not entries:
            implied_keys = self._mapping.infer_event_keys(row)
            if not implied_keys:
                return AGREES
            return Comparison(Finding.MISSING, implied_keys) if is_complete else UNKNOWN
        assert row.state is not None
        last, status = entries[-1], row.state.code
        published_status = lifecycle.STATUS_AFTER[last.key]
        if status != published_status:
            if status not in lifecycle.STATUSES:  # Such as SETTLED, which contradicts no event.
                return AGREES
            key = lifecycle.classify_status_change(
                published_status, status, has_parent=row.parent is not None
            )
            return Comparison(Finding.STALE, [key] if key else [])
        if len(entries) > 1 and self._has_conflicting_events(entries):
            return Comparison(Finding.ALTERED)
        if not last.digest or (digest := get_digest(row, last.key)) == last.digest:
            return AGREES
        if not digest or self._digester.has_changed(last.digest, digest):
            return Comparison(Finding.ALTERED)
        return _OUTDATED

    def select_current_entries(
        self, row: RowSnapshot | None, entries: list[Entry], get_digest: DigestFunction
    ) -> list[Entry]:
        """Return the entries whose amounts the row still gives."""
        if row is None:
            return []
        return [entry for entry in entries if self._has_same_amounts(row, entry, get_digest)]

    def _has_conflicting_events(self, entries: list[Entry]) -> bool:
        """Return whether two consecutive approvals among `entries` have different amounts.

        That happens when a restore undoes the first, and its id is then used again.
        """
        published = [entry for entry in entries if entry.is_published]
        return any(
            lifecycle.STATUS_AFTER[earlier.key] == lifecycle.APPROVED
            and lifecycle.STATUS_AFTER[later.key] == lifecycle.APPROVED
            and earlier.digest
            and later.digest
            and self._digester.has_changed(earlier.digest, later.digest)
            for earlier, later in pairwise(published)
        )

    def _has_same_amounts(self, row: RowSnapshot, entry: Entry, get_digest: DigestFunction) -> bool:
        if not entry.digest:
            return True
        digest = get_digest(row, entry.key)
        return bool(digest and not self._digester.has_changed(entry.digest, digest))


class EntityRule:
    """An entity agrees with its events if they give its existence, conditions and values."""

    def __init__(self, mapping: ModelMapping, *, keeps_deleted_rows: bool) -> None:
        self._mapping = mapping
        self._keeps_deleted_rows = keeps_deleted_rows
        self._state_keys = [f"{mapping.resource}.{name}" for name in (CREATED, UPDATED, DELETED)]
        self.created_key, self.updated_key, self.deleted_key = self._state_keys
        self.event_keys = set(mapping.event_types)

    def compare_row(
        self,
        row: RowSnapshot | None,
        entries: list[Entry],
        get_digest: DigestFunction,
        *,
        is_complete: bool = True,
    ) -> Comparison:
        """Compare a row, or `None` for one that is gone, with its entries in commit order.

        Unless `is_complete`, the row may have had earlier events than `entries`.
        """
        event_types = self._mapping.event_types
        state_entries = self.select_state_entries(entries)
        last = state_entries[-1] if state_entries else None
        if row is None or not is_live(row.state):
            if self.deleted_key in event_types and self._is_published_as_live(state_entries):
                finding = Finding.ORPHAN if row is None else Finding.STALE
                return Comparison(finding, [self.deleted_key])
            return AGREES
        logged_keys = {entry.key for entry in entries}
        absent_keys = [key for key in self._mapping.infer_event_keys(row) if key not in logged_keys]
        missing_keys = absent_keys if is_complete else []
        if last and last.key == self.deleted_key:
            if self.is_kept_after_deletion(entries):
                return AGREES
            if self.created_key in event_types:
                keys = dict.fromkeys([self.created_key, *missing_keys])
                return Comparison(Finding.STALE, list(keys))
            last = None
        is_outdated = False
        if last and last.is_published:
            has_changed, is_outdated = self._compare_values(row, last, get_digest)
            if has_changed and self.updated_key in event_types:
                if self.created_key not in missing_keys:
                    missing_keys.insert(0, self.updated_key)
                return Comparison(Finding.STALE, missing_keys)
        if missing_keys:
            return Comparison(Finding.MISSING, missing_keys, is_outdated)
        # An `updated` that agrees with the row says all that an expired `created` did.
        if any(key != self.created_key or last is None for key in absent_keys):
            return UNKNOWN
        return _OUTDATED if is_outdated else AGREES

    def get_refresh_keys(self) -> list[str]:
        """Return the key of the event that publishes an outdated row again, if there is one."""
        keys = (self.updated_key, self.created_key)
        return [key for key in keys if key in self.event_keys][:1]

    def select_state_entries(self, entries: list[Entry]) -> list[Entry]:
        """Return the created, updated and deleted entries: this major version's, if it has any."""
        state_entries = [entry for entry in entries if entry.key in self._state_keys]
        return list(filter(self.is_own_version, state_entries)) or state_entries

    def is_kept_after_deletion(self, entries: list[Entry]) -> bool:
        """Return whether the row was deleted, and may exist only because a trigger has kept it."""
        if not self._keeps_deleted_rows:
            return False
        state_entries = self.select_state_entries(entries)
        return bool(state_entries) and state_entries[-1].key == self.deleted_key

    def is_own_version(self, entry: Entry) -> bool:
        """Return whether `entry` has the major version of this mapping."""
        return get_major_version(entry.schema_version) == self._mapping.major_version

    def select_current_entries(
        self, row: RowSnapshot | None, entries: list[Entry], get_digest: DigestFunction
    ) -> list[Entry]:
        """Return the entries that can be sent again without undoing a later event."""
        entries = list(filter(self.is_own_version, entries))
        state_entries = self.select_state_entries(entries)
        is_deleted = bool(state_entries) and state_entries[-1].key == self.deleted_key
        if row is None or not is_live(row.state) or self.is_kept_after_deletion(entries):
            return state_entries[-1:] if is_deleted else []
        current_keys = {self.updated_key, *self._mapping.infer_event_keys(row)}
        current_entries: list[Entry] = []
        for entry in entries:
            has_changed, _ = self._compare_values(row, entry, get_digest)
            if entry.key == self.deleted_key or (has_changed and entry.key in self._state_keys):
                # It supersedes the earlier ones, even if the row has since regained their values.
                current_entries.clear()
            elif not has_changed and entry.key in current_keys & self.event_keys:
                current_entries.append(entry)
        return current_entries

    def _is_published_as_live(self, state_entries: list[Entry]) -> bool:
        published = [entry for entry in state_entries if entry.is_published]
        if not published:
            return False
        return self.deleted_key not in (published[-1].key, state_entries[-1].key)

    def _compare_values(
        self, row: RowSnapshot, entry: Entry, get_digest: DigestFunction
    ) -> tuple[bool, bool]:
        """Return whether a value has changed since `entry`, and whether the mapping has."""
        event_type = self._mapping.event_types.get(entry.key)
        if event_type is None or not self.is_own_version(entry) or not entry.digest:
            return False, True
        is_outdated = entry.schema_version != event_type.schema_version
        digest = get_digest(row, entry.key)
        if digest is None:
            return True, is_outdated
        if digest == entry.digest:
            return False, is_outdated
        digester = get_digester(entry.key, entry.schema_version)
        assert digester is not None
        is_outdated = is_outdated or not digester.has_same_keys(entry.digest, digest)
        return digester.has_changed(entry.digest, digest), is_outdated
