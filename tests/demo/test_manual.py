"""Each page of the manual, followed from top to bottom on the demo, shows what is printed."""

import shutil

import pytest
import time_machine

from tests.demo.conftest import NOW
from tests.manual import ON_THE_LABS, PAGES, ROOT
from tests.transcripts import output_in_process, replayed

SHOWING_OUTPUT = [
    page for page in PAGES if "\n```console\n" in page.read_text() and page not in ON_THE_LABS
]


@pytest.fixture
def reader(demo, ask, tmp_path, monkeypatch):
    """In a folder with a copy of the demo, as the tutorial leaves one, a minute after it ended."""
    shutil.copy(demo.home / "demo.db", tmp_path)
    shutil.copytree(demo.config.parent, tmp_path / "demo.db.d")
    config = tmp_path / "demo.db.d/config.yaml"
    config.write_text(config.read_text().replace(f"{demo.home}/", ""))
    monkeypatch.setenv("GPUTALLY_CONFIG", "demo.db.d/config.yaml")
    monkeypatch.setenv("COLUMNS", "80")
    with time_machine.travel(NOW + 60, tick=False):
        yield
    (tmp_path / "demo.db").unlink()


@pytest.mark.parametrize("page", SHOWING_OUTPUT, ids=lambda page: page.stem)
def test_the_page_shows_what_its_commands_print(page, reader, pytestconfig):
    current = replayed(page.read_text(), output_in_process)
    if pytestconfig.getoption("--update-golden"):
        page.write_text(current)
    assert page.read_text() == current, f"{page.relative_to(ROOT)}: see --update-golden"
