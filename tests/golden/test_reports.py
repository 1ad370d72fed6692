"""Each report on a simulated fleet, from files and from a store, against its file in reports/.

The files show what the reports say, right or wrong. After a change that you meant, run
`pytest tests/golden --update-golden`, and read `git diff --word-diff`.
"""

import json
import re
from functools import cache
from itertools import groupby
from pathlib import Path

import pytest

from gputally.cli.main import run
from tests.golden import fleet
from tests.labs.web import alone_in

GOLDEN = Path(__file__).with_name("reports")
DECIMALS = 4
MOST_ROWS = 40  # Of a longer table, every so-many-th row is kept.
SAME = "as from files"

WHOLE = "--since 2026-05-29T00:00 --until 2026-05-29T08:00"
PART = "--since 2026-05-29T02:12 --until 2026-05-29T05:40"  # It cuts runs, gaps and a bucket.
COMMANDS = {
    "free": "free --all",
    "free-fit": "free --fit gpus=2,cpus=8",
    "waits": f"waits {WHOLE}",
    "gpus": "gpus",
    "job-two-nodes": "job 101",
    "job-part": f"job 101 {PART}",
    "job-samples-and-summary": "job 102",
    "job-running": "job 104",
    "job-sole-tenant": "job 107",
    "job-summary-only": "job 108",
    "job-unmeasured": "job 109",
    "job-mig": "job 110",
    "job-waiting": "job 112",
    "job-mine": f"job -u cat {WHOLE}",
    "job-pods": "job ml/Job/tune",
    "job-mig-pod": "job ml/embed",
    "job-time-sliced": "job lab/nb-eve",
    "workloads": "workloads",
    "workloads-whole": f"workloads {WHOLE}",
    "workloads-part": f"workloads {PART}",
    "nodes": "nodes",
    "nodes-whole": f"nodes {WHOLE}",
    "nodes-part": f"nodes {PART}",
    "node-whole-cards": f"nodes --node a2 {WHOLE}",
    "node-mig": "nodes --node k3",
    "node-time-sliced": f"nodes --node k2 {PART}",
    "ledger-by-cluster": f"ledger --every day {WHOLE}",
    "ledger-by-model": f"ledger --by model {WHOLE}",
    "ledger-by-owner": f"ledger --by owner {WHOLE}",
    "ledger-by-workload": f"ledger --by workload {WHOLE}",
    "ledger-part": f"ledger --by pool {PART}",
    "statement": "statement --month 2026-05",
    "health": f"health {WHOLE}",
    "health-after-the-fault": "health --since 2026-05-29T07:00 --until 2026-05-29T08:00",
    "reliability": f"reliability {WHOLE}",
    "card": f"card a2/1 {WHOLE}",
    "card-mig": f"card m1/0 {WHOLE}",
    "alerts": f"alerts {WHOLE}",
    "why-oversized": "why 102",
    "why-idle": "why 104",
    "rightsize": f"rightsize {WHOLE}",
    "rightsize-job": "rightsize 102",
    "mig-plan": f"mig-plan {WHOLE}",
    "whatif": f"whatif --add a100=4 --stop-idle --follow-advice --curve {WHOLE}",
    "backtest-stopping": f"backtest cancel-zero-gpu-jobs --set cancel_minutes=45,90 {WHOLE}",
    "backtest-mail": f"backtest gpu-model-too-powerful --set gpu_util_threshold=13,20 {WHOLE}",
    "impact": "impact",
    "inference": f"inference {WHOLE}",
    "overview": f"overview {WHOLE}",
}
SITES = {"mig-plan": fleet.crowded, "impact": fleet.notified}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """For a site, its folder and the options that read it: from files, and from a store."""

    @cache
    def make(simulate):
        folder, site = tmp_path_factory.mktemp(simulate.__name__), simulate()
        (folder / "config.yaml").write_text(fleet.CONFIG)
        files, store = site.save(folder), ["--store", str(folder / "store.db")]
        options = ["--config", str(folder / "config.yaml"), "--since", str(site.start)]
        with alone_in(folder):
            assert run(["collect", *files, *store, *options]) == 0
        return folder, {"files": files, "store": store}

    return make


@pytest.mark.parametrize("name", COMMANDS)
def test_report(name, inputs, ask, tmp_path, capsys, request):
    folder, ways = inputs(SITES.get(name, fleet.fleet))
    capsys.readouterr()  # What `collect` printed.
    if name == "impact":
        fleet.log_notices(tmp_path / "logs")
    found = {"command": COMMANDS[name]}
    for way, options in ways.items():
        outcome = ask(*COMMANDS[name].split(), *options, config=fleet.CONFIG)
        found[way] = digest(outcome, folder)
    for part, value in found["files"].items():
        if part in found["store"] and not any(differences(value, found["store"][part])):
            found["store"][part] = SAME
    file = GOLDEN / f"{name}.json"
    changes = list(differences(json.loads(file.read_text()) if file.exists() else None, found))
    if changes and request.config.getoption("--update-golden"):
        file.write_text(layout(found) + "\n")
    elif changes:
        remedy = f"{len(changes)} in all. If you meant them: pytest tests/golden --update-golden"
        pytest.fail("\n".join([f"gputally {COMMANDS[name]}", *changes[:40], remedy]), pytrace=False)


def test_every_golden_file_is_in_use():
    assert {file.stem for file in GOLDEN.iterdir()} == set(COMMANDS)


def test_a_changed_figure_is_named_and_rounding_is_not():
    before = {"rows": [{"id": "7", "used": 0.8, "cost": 1.2345, "held": 0}]}
    after = {"rows": [{"id": "7", "used": 0.4, "cost": 1.2346}]}
    assert list(differences(before, after)) == [
        ".rows[7].used: 0.8 -> 0.4",
        ".rows[7].held: 0 -> null",
    ]


def digest(outcome, folder):
    """The report without what depends on the clock or the machine. Rows leave out their nulls."""
    assert outcome.stdout.startswith("{"), outcome.stderr
    text = re.sub(r"\(\w+(?: \w+)? ago\)", "(AGE ago)", outcome.stdout.replace(str(folder), "DIR"))
    report = json.loads(text)
    parts = {"status": outcome.status}
    for name, table in report.pop("tables").items():
        rows = table["rows"]
        parts[f"table {name}"] = {
            "columns": " ".join(rows[0] if rows else ()),
            "count": len(rows),
            "rows": [_figures(row) for row in rows[:: len(rows) // (MOST_ROWS + 1) + 1]],
            "total": table["total"] and _figures(table["total"]),
        }
    return parts | report


def _figures(row):
    return {name: _short(value) for name, value in row.items() if value is not None}


def _short(value):
    if isinstance(value, float):
        return round(value) if round(value, DECIMALS).is_integer() else round(value, DECIMALS)
    if isinstance(value, list) and len(value) > 8:  # A series, as [value, times] pairs.
        return [[each, len(list(same))] for each, same in groupby(map(_short, value))]
    return list(map(_short, value)) if isinstance(value, list) else value


def differences(old, new, path=""):
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, (before, after) in enumerate(zip(old, new, strict=True)):
            name = next(iter(before.values()), place) if isinstance(before, dict) else place
            yield from differences(before, after, f"{path}[{name}]")
    elif {type(old), type(new)} <= {int, float}:
        if abs(old - new) > 1.5 * 10**-DECIMALS:  # A tie can round either way.
            yield f"{path}: {old} -> {new}"
    elif old != new:
        yield f"{path}: {json.dumps(old)[:300]} -> {json.dumps(new)[:300]}"


def layout(value, depth=0):
    """JSON with a line for each row and each note."""
    indent = "\n" + " " * (depth + 1)
    if isinstance(value, dict) and value and depth < 3:
        lines = (f"{json.dumps(key)}: {layout(each, depth + 1)}" for key, each in value.items())
        return "{" + indent + f",{indent}".join(lines) + indent[:-1] + "}"
    if isinstance(value, list) and value:
        lines = (json.dumps(each, ensure_ascii=False) for each in value)
        return "[" + indent + f",{indent}".join(lines) + indent[:-1] + "]"
    return json.dumps(value, ensure_ascii=False)
