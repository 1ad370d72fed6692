"""Which tests share a worker, and which start first, so that no worker is left alone at the end."""

from collections import defaultdict

import pytest

# Fixtures that take half a minute or more to set up, so the files that read one stay together.
SHARED = BUSY, DEMO = "busy_slurm", "demo"
# Few tests, but a minute or more.
LONGEST = [
    BUSY,
    "tests/test_package.py",
    DEMO,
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
        shared = (name for name in SHARED for item in own if name in item.fixturenames)
        groups[next(shared, file)] += own

    def rank(name):
        slow = sum(not SLOW_FIXTURES.isdisjoint(item.fixturenames) for item in groups[name])
        return [*LONGEST, name].index(name), -slow, -len(groups[name]), name

    items.clear()
    for name in sorted(groups, key=rank):
        for item in groups[name]:
            item.add_marker(pytest.mark.xdist_group(name.replace("/", "-")))
            items.append(item)
