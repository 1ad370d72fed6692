"""--send, to a real mail server."""

import time

from gputally.store.statements import Statements
from gputally.store.store import Store
from tests.statements.conftest import PRICES

CONTACTS = (
    "statements:\n  contacts: {bio: [lee@example.org, pay@example.org], physics: max@example.org}\n"
)


def statuses(outcome):
    return [row["status"] for row in outcome.rows("mails")]


def test_each_contact_gets_their_groups_statement_once(bill, ask, either_store, smtp):
    config = PRICES + smtp.config + CONTACTS
    assert "only a closed month" in bill(either_store, 5, "--send", config=config).stderr
    assert bill(either_store, 5, "--close", config=config).status == 0
    assert smtp.messages == []
    smtp.refused.add("pay@example.org")
    first = bill(either_store, 5, "--send", config=config)
    assert (first.status, statuses(first)) == (3, ["sent", "failed", "sent"])
    assert smtp.messages[0]["Subject"] == "GPU service: Statement for 2026-05: bio"
    for form in ("plain", "html"):
        bio, physics = smtp.text(0, form), smtp.text(1, form)
        assert ("46.00 USD" in bio, "88.00 USD" in physics) == (True, True)
        assert not any(word in bio for word in ("physics", "bob", "134.00"))
    logged = ask("audit", "statement", config=config).rows("actions")
    assert sorted(row["to"] for row in logged if row["to"] and row["status"] == "done") == [
        *("lee@example.org", "max@example.org")
    ]

    smtp.refused.clear()
    # From another machine, with another audit log, and a copy of the store.
    assert ask("store", "backup", "copy.db", "--store", either_store).status == 0
    again = bill("copy.db", 5, "--send", config=config.replace(": violations", ": elsewhere"))
    assert (again.status, statuses(again)) == (0, ["sent before", "sent", "sent before"])
    assert smtp.recipients == ["lee@example.org", "max@example.org", "pay@example.org"]


def test_groups_without_a_contact_are_listed_and_one_group_can_be_mailed(bill, store, smtp):
    config = PRICES + smtp.config + "statements: {contacts: {physics: max@example.org}}"
    bill(store, 5, "--close")
    assert statuses(bill(store, 5, "--send", "--group", "bio", config=config)) == ["no contact"]
    assert statuses(bill(store, 5, "--send", config=config)) == ["no contact", "sent"]


def test_a_mail_that_another_run_has_begun_is_left_to_it_for_an_hour(bill, store, smtp):
    bill(store, 5, "--close")
    writer = Store.for_writing(store)
    for address, minutes in (("lee@example.org", 5), ("pay@example.org", 65)):
        Statements(writer).claim_mail(("2026-05", "bio", address), time.time() - 60 * minutes)
    writer.database.close()
    outcome = bill(store, 5, "--send", config=PRICES + smtp.config + CONTACTS)
    assert statuses(outcome) == ["unconfirmed", "sent", "sent"]
    assert "pay@example.org, who may get the mail twice" in outcome.stderr


def test_wrong_mail_settings_are_refused_before_anything_is_closed(bill, store, smtp):
    for contacts, said in (
        ("", "statements.contacts"),
        ("statements: {contacts: {bio: x}}", "'x'"),
    ):
        outcome = bill(store, 5, "--close", "--send", config=PRICES + smtp.config + contacts)
        assert (outcome.status, said in outcome.stderr) == (2, True)
    assert bill(store, 5).rows("period")[0]["status"] == "open"
