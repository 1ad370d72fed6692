"""Which tests share a worker, and which start first, so that no worker is left alone at the end."""

from collections import defaultdict

import pytest

BUSY = "busy_slurm"  # Half a minute to set up, so the files that read it stay together.
# Few tests, but a minute or more.
LONGEST = [
    BUSY,
    "tests/test_package.py",
    "tests/demo/test_demo.py",
    "tests/reports/test_ledger_labs.py",
    "tests/web/test_browser.py",
]
SLOW_FIXTURES = {"gputally", "slurm", "kube_server", "postgres", "start_prometheus", "site"}


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(items):
    files, groups = defaultdict(list), defaultdict(list)
    for item in items:
        files[item.nodeid.partition("::")[0]].append(item)
    for file, own in files.items():
        groups[BUSY if any(BUSY in item.fixturenames for item in own) else file] += own

    def rank(name):
        slow = sum(not SLOW_FIXTURES.isdisjoint(item.fixturenames) for item in groups[name])
        return [*LONGEST, name].index(name), -slow, -len(groups[name]), name

    items.clear()
    for name in sorted(groups, key=rank):
        for item in groups[name]:
            item.add_marker(pytest.mark.xdist_group(name.replace("/", "-")))
            items.append(item)
