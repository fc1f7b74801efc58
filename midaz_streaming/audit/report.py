"""The options of an audit, and its results."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from midaz_streaming.exceptions import StreamingError


class AuditError(StreamingError):
    """An audit, backfill or snapshot was refused or did not finish."""


class Finding(StrEnum):
    """A kind of difference between a row, the event log and the topic."""

    MISSING = "missing"
    STALE = "stale"
    ALTERED = "altered"
    ORPHAN = "orphan"
    LOST = "lost"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Selection:
    """Narrows a run. With the defaults it covers every tracked table."""

    resource: str = ""
    database: str = ""
    tenants: Sequence[str] = ()
    # Whether `tenants` filters the rows of a shared table. Otherwise it is their default tenant.
    is_tenant_filter: bool = False


@dataclass(frozen=True)
class AuditOptions:
    """The options of `streaming_audit` and `streaming_backfill`, under the same names."""

    since: datetime | None = None
    repair: bool = False
    confirm_deletions: bool = False
    max_ids: int = 10
    # The remaining options are the backfill's.
    is_backfill: bool = False
    before: datetime | None = None
    include_updated: bool = False
    include_suppressed: bool = False
    refresh: bool = False
    worker_count: int = 1


@dataclass
class Report:
    """What a run, or one batch of it, has found and done."""

    max_ids: int = 10
    # Counts of rows and events by name, such as "rows", "outdated" and "published".
    totals: Counter[str] = field(default_factory=Counter)
    findings: Counter[Finding] = field(default_factory=Counter)
    ids: dict[Finding, list[dict[str, str]]] = field(default_factory=lambda: defaultdict(list))
    # The events that a repair publishes, by event key.
    repairs: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    # Whether the log has been written since the first event, so that it lacks none.
    is_log_complete: bool = True
    sees_back_to: datetime | None = None

    @property
    def is_clean(self) -> bool:
        """Whether there is no finding but Unknown."""
        return self.findings.total() == self.findings[Finding.UNKNOWN]

    def add_finding(self, finding: Finding, resource: str, row_id: str, tenant: str = "") -> None:
        """Count a finding, and keep its id if fewer than `max_ids` are kept."""
        self.findings[finding] += 1
        if len(self.ids[finding]) < self.max_ids:
            row = {"resource": resource, "id": row_id}
            if tenant:
                row["tenant"] = tenant
            self.ids[finding].append(row)

    def add_note(self, text: str) -> None:
        """Add a sentence to the output, once."""
        if text not in self.notes:
            self.notes.append(text)

    def merge(self, other: Report) -> None:
        """Add the results of a batch."""
        self.totals.update(other.totals)
        self.findings.update(other.findings)
        self.repairs.update(other.repairs)
        for finding, rows in other.ids.items():
            self.ids[finding] += rows[: max(0, self.max_ids - len(self.ids[finding]))]
        for text in other.notes:
            self.add_note(text)
