"""One request behind the command, the Python function and the route."""

import pytest

import gputally
from gputally.reports.registry import REQUESTS, request_type
from tests.slurm_text import row, sacct


def test_values_are_read_as_their_fields_declare():
    ledger = request_type("ledger").parse({"by": ["model", "User"], "every": None})
    assert (ledger.by, ledger.every) == (("model", "owner"), None)
    described = request_type("rightsize").parse({"util": ".5", "power": 0, "owner": "ann"})
    assert (described.util, described.power, described.owner) == (0.5, 0.0, ("ann",))
    job = request_type("job").parse({"id": 7, "no_advice": "Yes"})
    assert (job.id, job.no_advice) == ("7", True)


def test_a_server_is_sent_only_what_differs_from_the_defaults():
    free = request_type("free").parse({"nodelist": ["n[1-900]", "m1"], "all": False, "fit": None})
    assert [*free.given()] == [("nodelist", "n[1-900]"), ("nodelist", "m1")]
    assert [*request_type("rightsize").parse({"mem_gib": 0}).given()] == [("mem-gib", "0.0")]


@pytest.mark.parametrize(
    ("command", "values", "message"),
    [
        ("card", {}, "card: it is missing."),
        ("job", {"id": [1, 2]}, "id: give only one."),
        ("free", {"all": "perhaps"}, "--all: write true or false."),
        ("rightsize", {"mem_gib": "much"}, "--mem-gib: 'much' is not a number."),
        ("ledger", {"every": "hour"}, "--every: 'hour' is not one of 'day', 'week', 'month'."),
        *(
            (
                "mig-plan",
                {"time_limit": each},
                "--time-limit: it must be above 0 and at most 86400.",
            )
            for each in (0, 86401, "nan")
        ),
    ],
)
def test_a_wrong_value_is_named(command, values, message):
    with pytest.raises(gputally.UsageError) as raised:
        request_type(command).parse(values)
    assert str(raised.value) == message


def test_the_command_and_the_function_refuse_in_the_same_words(ask):
    with pytest.raises(gputally.UsageError) as raised:
        gputally.workloads(sharing="generous")
    outcome = ask("workloads", "--sharing", "generous", saved=[sacct(row(1))])
    assert (outcome.status, outcome.stderr) == (2, f"gputally: {raised.value}\n")


def test_no_registered_request_takes_a_path():
    kinds = {each.kind for name in REQUESTS for each in request_type(name).parameters()}
    assert kinds == {str, float, bool}


def test_help_loads_no_report(gputally):
    outcome = gputally("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in outcome.stderr.split("\n")}
    assert ("gputally.reports.request" in loaded, "mig-plan" in outcome.stdout) == (True, True)
    assert loaded & {"polars", "sqlite3", "httpx", "gputally.sources.slurm.scheduler"} == set()
