"""Random commits on tracked rows, compared with a small reference model."""

from django.db import transaction
from django.db.models import Q
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.apps.shop.models import Invoice
from tests.integration.capture.test_bulk import upsert_rows
from tests.support import parametrize_databases

rows = Invoice.objects
values = st.fixed_dictionaries(
    {"total": st.integers(0, 1), "state": st.sampled_from(["open", "late", "void"])}
)
writes = st.tuples(
    st.sampled_from(["save", "upsert", "update", "delete", "delete_all"]), st.integers(1, 2), values
)
commits = st.lists(st.tuples(st.lists(writes, max_size=5), st.booleans()), max_size=5)


def apply_write(method, key, new, table):
    """Make the write in the database, and in a dict."""
    if method == "save":
        Invoice(pk=key, **new).save()
    elif method == "upsert":
        upsert_rows(Invoice, [Invoice(pk=key, **new)], list(new), ["pk"])
    elif method == "update":
        rows.filter(pk=key).update(**new)
        return table | {key: new} if key in table else table
    else:
        (Invoice(pk=key) if method == "delete" else rows.filter(pk=key)).delete()
        return {other: row for other, row in table.items() if other != key}
    return table | {key: new}


def list_expected_events(history):
    """Return the event names of one commit, given each state that a row went through."""
    is_live = [row is not None and row["state"] != "void" for row in history]
    late = [row is not None and row["state"] == "late" for row in history]
    names = ["updated"] if all(is_live) and history[0]["total"] != history[-1]["total"] else []
    for step in range(1, len(history)):
        names += [["deleted", "created"][is_live[step]]] * (is_live[step] != is_live[step - 1])
        names += ["overdue"] * (late[step] and not late[step - 1])
    return names


@parametrize_databases("postgresql", "sqlite", "mariadb")
def test_random_commits_publish_the_reference_model_events(sent, track):
    conditions = {"deleted": Q(state="void"), "facts": {"overdue": Q(state="late")}}
    track(Invoice, "invoice", fields={"total": "total"}, **conditions)

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(commits)
    def check_program(program):
        rows.all().delete()
        table = {}
        for steps, rolls_back in program:
            sent.clear()
            tables = [table]
            with transaction.atomic():
                for step in steps:
                    tables.append(apply_write(*step, tables[-1]))
                transaction.set_rollback(rolls_back)
            table = tables[0 if rolls_back else -1]
            for key in (1, 2):
                names = [name for name, subject in sent.summaries if subject == str(key)]
                expected = (
                    []
                    if rolls_back
                    else list_expected_events([table_state.get(key) for table_state in tables])
                )
                assert sorted(names) == sorted(expected)
                assert [n for n in names if n != "updated"] == [
                    n for n in expected if n != "updated"
                ]

    check_program()
