import pytest
import yaml

from gputally.config.load import load_config
from tests.labs.kube import as_list, features
from tests.labs.kube import node as kube_node
from tests.slurm_text import PAGE_ENTRY, node


def test_the_documented_entry_is_valid_as_it_is(ask):
    outcome = ask("config", "check", config=PAGE_ENTRY)
    statuses = {row["check"]: row["status"] for row in outcome.rows("checks")}
    assert (outcome.status, statuses["gpu-model-too-powerful"], statuses["mail"]) == (
        0,
        "ok",
        "warning",
    )


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (PAGE_ENTRY.replace("util_threshold", "util_treshold"), "'gpu_util_threshold'"),
        ("smtp-sever: x\n" + PAGE_ENTRY, "'smtp-server'"),
        (PAGE_ENTRY.replace("too-", "to-"), "'gpu-model-too-powerful'"),
        (PAGE_ENTRY.replace("   20 ", "  120 "), "line 6"),
        (PAGE_ENTRY.replace("   61 ", " soon "), "'soon'"),
        ("gpu-model-too-powerful: {cluster: a}", "'gpu_util_threshold' is missing"),
        (PAGE_ENTRY + PAGE_ENTRY, "given twice"),
        (PAGE_ENTRY + "  nodelist: n[1-\n", "bracket"),
        ("a:\n\tb: 1", "not tabs"),
    ],
    ids=lambda text: text[-24:],
)
@pytest.mark.parametrize("command", [("config", "check"), ("alerts",)])
def test_a_mistake_is_named(ask, command, config, said):
    outcome = ask(*command, config=config)
    assert (outcome.status, said in outcome.stderr) == (2, True), outcome.stderr


def test_a_password_is_never_quoted(ask):
    outcome = ask("config", "check", config="smtp-password: 's3cret\nsender: x")
    assert (outcome.status, "s3cret" in outcome.stdout + outcome.stderr) == (2, False)


def test_options_beat_variables_which_beat_the_file(ask, tmp_path, monkeypatch):
    file = tmp_path / "c.yaml"
    file.write_text("since: 1d\nuntil: 1h\ncluster: no\nDAYS: 36h\n")
    monkeypatch.setenv("GPUTALLY_SINCE", "2d")
    monkeypatch.setenv("GPUTALLY_UNTIL", "2h")
    settings = load_config(str(file), {"since": "3d"}).settings
    assert (settings.since, settings.until, settings.cluster, settings.days) == (
        "3d",
        "2h",
        ("no",),
        1.5,
    )


def test_a_variable_stands_for_an_option(ask, tmp_path, monkeypatch):
    (tmp_path / "nodes").write_text(node())
    monkeypatch.setenv("GPUTALLY_FROM", "nodes")
    monkeypatch.setenv("GPUTALLY_OUTPUT", "json")
    assert ask("free", output=None).total("nodes")["free"] == 4


def test_w10_old_keys_are_pointed_out(ask):
    outcome = ask("config", "check", config=PAGE_ENTRY + "  gpu_mem_threshold: 10\n")
    [check] = [row for row in outcome.rows("checks") if row["check"] == "gpu-model-too-powerful"]
    assert (check["status"], "gpu_mem_usage_max" in check["remedy"]) == ("warning", True)


@pytest.mark.parametrize(
    ("saved", "cores"),
    [
        ([], []),
        (
            [node(more="Partitions=gpu"), node("n2", "gpu:a100:2", "", more="Partitions=odd")],
            [4, 8],
        ),
        ([as_list(kube_node("n", labels=features() | {"karpenter.sh/nodepool": "a: b"}))], [8]),
    ],
    ids=["nothing", "slurm", "kubernetes"],
)
def test_init_writes_a_valid_config_for_what_it_finds(ask, tmp_path, saved, cores):
    assert ask("config", "init", "new/site.yaml", saved=saved, output=None).status == 0
    checks = ask("config", "check", "--config", "new/site.yaml").rows("checks")
    assert [row for row in checks if row["status"] != "ok" and row["check"] != "mail"] == []
    written = yaml.safe_load((tmp_path / "new/site.yaml").read_text())
    assert [v["cores_per_gpu_target"] for k, v in written.items() if "many-cores" in k] == cores
    assert written["cancel-zero-gpu-jobs"]["all_gpus_idle"]
    assert ask("config", "init", "new/site.yaml", output=None).status == 2
