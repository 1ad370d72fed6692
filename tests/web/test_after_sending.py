"""What Alerts shows after a dry run, and after mail has gone through a real server."""

import re

import pytest

from tests import slurm_text
from tests.labs.support import wait_until
from tests.labs.web import CONFIG, as_user
from tests.web.reading import panel, words


@pytest.fixture
def mailing(serve, ask, smtp, tmp_path):
    """A server, and a function that runs `alerts` beside it. Both ann and bob are due a mail."""
    (tmp_path / "jobs").write_text(slurm_text.sacct(slurm_text.row(1), slurm_text.row(2, "bob")))
    config = CONFIG.replace("refresh: 1h", "refresh: 0.5") + smtp.config
    site = serve(config, **{"from": (str(tmp_path / "jobs"),)})
    return site, lambda *flags: ask("alerts", *flags, saved=[tmp_path / "jobs"], config=config)


def rows(site, path, table, user="root"):
    """As the text that a reader sees."""
    page = site.get(path, headers=as_user(user))
    assert page.status_code == 200
    body = panel(page, table).partition("<tbody>")[2] if f'id="{table}"' in page.text else ""
    return list(map(words, body.partition("</tbody>")[0].split("<tr>")[1:]))


def statuses(site):
    return [re.search("dry-run|suppressed", each)[0] for each in rows(site, "/alerts", "owners")]


def test_a_dry_run_leaves_no_trace(mailing, smtp):
    site, alerts = mailing
    assert "Hello ann," in alerts("--preview").stderr
    assert (smtp.messages, statuses(site)) == ([], ["dry-run", "dry-run"])
    assert rows(site, "/audit", "actions") == []


def test_a_real_send_shows_and_only_to_whom_it_concerns(mailing, smtp):
    site, alerts = mailing
    assert statuses(site) == ["dry-run", "dry-run"]
    smtp.refused.add("bob@example.org")
    assert alerts("--send").status == 3
    assert smtp.recipients == ["ann@example.org"]

    # bob's mail was refused, so he is still due one.
    wait_until(lambda: statuses(site) == ["suppressed", "dry-run"], "the page to be made anew")
    assert "last mailed" in rows(site, "/alerts", "owners")[0]
    assert "./audit?part=1" in site.get("/alerts", headers=as_user("root")).text
    failed, done = rows(site, "/audit?part=1", "actions")
    assert done.endswith("mail done ann 1 ann@example.org")
    assert ("mail failed bob" in failed, "550 no such mailbox" in failed) == (True, True)
    assert rows(site, "/audit", "actions", "ann") == [done]
    assert rows(site, "/audit", "actions", "sam") == []

    [mail] = rows(site, "/audit?table=mails", "mails", "ann")
    assert " ".join(smtp.text().split()) in mail
    assert rows(site, "/audit?table=mails", "mails", "sam") == []
