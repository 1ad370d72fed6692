"""A page speaks of its own controls, and in the words of the scheduler that it shows."""

import html
import re
from pathlib import Path

import pytest

from gputally.web.links import Links
from gputally.web.sitemap import PAGES
from gputally.web.wording import Wording
from tests.labs.web import as_user
from tests.web.reading import link, main_of, words

SURFACE = (Path(__file__).parents[1] / "promises/surface.txt").read_text()
OURS = set(re.findall(r" (--?[a-z][\w-]*)", SURFACE))  # Other programs' options may be named.
OPTION = re.compile(rf"(?<![\w-])({'|'.join(OURS)})(?![\w-])")
OF_SLURM = re.compile(
    r"(?i)\b(slurm|partitions?(?! nothing)|accounts?|sbatch|scancel|sacct|scontrol|gres|qos)\b"
)
# By report, beside the bare page. Mistakes are among them, since errors have words too.
QUERIES = {
    "job": ["id=ml/Deployment/chat", "id=ml/tune", "id=ml/tune&until=71h", "id=nobody"],
    "why": ["id=ml/tune"],
    "card": ["card=k2/0", "card=k9/0&since=1h"],
    "nodes": ["node=k1", "group=serve", "group=none", "since=1h&until=2099-01-01"],
    "free": ["fit=gpus=1", "fit=gpus=9", "partition=none"],
    "workloads": ["since=7d", "owner=nobody", "since=2099-01-01&until=2098-01-01"],
    "rightsize": ["id=ml/tune", "model=a100&util=40&mem-gib=4", "model=a100"],
    "backtest": ["rule=gpu-model-too-powerful", "for=cancel-zero-gpu-jobs"],
    "whatif": ["add=h100=1", "add=h100"],
    "waits": ["since=1h", "partition=none"],
    "ledger": ["by=pool", "by=qos"],
}
# Doctor and Status are about the whole server, whichever cluster is chosen.
PATHS = [
    f"/{page.path}?{query}"
    for page in PAGES.values()
    if page.path not in ("doctor", "status", "search", "mine")
    for query in ("", *QUERIES.get(page.report, ()))
] + ["/mine?", "/search?q=a"]


def said(page):
    """With what a pointer reveals, and without what is to be pasted into other programs."""
    markup = re.sub(r"(?s)<pre>.*?</pre>|<code>(?!gputally|--)[^<]*</code>", "", main_of(page))
    markup = re.sub(r"(?s)CSV:.*?</p>", "", markup)  # The tables' names are those of the API.
    hidden = re.findall(r'(?:title|placeholder|aria-label)="([^"]*)"', markup)
    return " ".join([words(markup), *map(html.unescape, hidden)])


def around(pattern, text):
    return [text[max(0, m.start() - 40) : m.end() + 30] for m in pattern.finditer(text)]


def test_no_page_names_an_option_or_speaks_slurm_of_kubernetes(fleet):
    found = {}
    for path in PATHS:
        page = fleet.get(f"{path}&cluster=cloud")
        assert page.status_code < 500, path
        text = said(page)
        found |= dict.fromkeys([*around(OPTION, text), *around(OF_SLURM, text)], path)
    assert not found, "\n".join(f"{path}: {text}" for text, path in found.items())


def test_nor_on_saved_input_of_both_schedulers(site):

    paths = ("/", "/doctor", "/status", "/workloads", "/health", "/job?id=7102")
    pages = (site.get(path, headers=as_user("root")) for path in paths)
    assert [each for page in pages for each in around(OPTION, said(page))] == []


@pytest.mark.parametrize(
    ("cluster", "noun"), [("campus", "Partition"), ("cloud", "Node group"), ("", "Pool")]
)
def test_a_pool_has_its_schedulers_name(fleet, cluster, noun):
    text = words(fleet.get(f"/free?fit=gpus=9&cluster={cluster}"))
    assert f"Request {noun} Model" in text
    assert f"{noun} Model Can ever fit" in text


def test_a_schedulers_command_stays_whole(fleet):
    assert (
        "<code>kubectl --context=cloud cordon k2</code>" in fleet.get("/health?cluster=cloud").text
    )


def test_an_option_becomes_a_control_and_a_command_a_link(fleet):
    assert "Widen it with the time picker." in words(fleet.get("/waits?since=1h"))
    page = fleet.get("/health")
    assert link(page, "Doctor") == "/doctor"
    wording = Wording(
        Links("alerts", [], []),
        systems=["kubernetes"],
        pages=PAGES,
        fields=[],
        options=[],
        report=None,
    )
    assert words(wording.prose("`gputally rightsize ID` says.")) == "The page Right-sizing says."
    assert wording.plain("No job is of the partition 'gpu'.").endswith("the node group 'gpu'.")
    assert 'id="cards"' in fleet.get(link(page.text.partition("<footer")[2], "Cards")).text
