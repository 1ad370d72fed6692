"""Files as people save and paste them give the clean file's result, or a message."""

import gzip
import io
import json
import re
import textwrap

import pytest
import yaml

from tests import saved_samples as samples
from tests.saved_samples import CARD, FLEET, JOB, NODES, SACCT, SINFO, SQUEUE
from tests.slurm_text import node, shown_job

FORMS = {
    "clean": lambda text: text,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "latin-1": lambda text: text.encode("latin-1"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no last newline": str.rstrip,
    "title": lambda text: f"GPUs on Monday\n==============\n\n{text}",
    "prompts": lambda text: f"(base) [ann@login ~]$ ./show -o JobID,User\n{text}[ann@login ~]$ ",
    "last prompt": lambda text: f"{text}ann@login:~/logs$ ",
    "ticket": lambda text: f"Hello,\n\n```console\n$ show\n{text}```\nThanks\n",
    "indented": lambda text: textwrap.indent(text, "    "),
    "twice": lambda text: text.encode("utf-8-sig") * 2,
}


def picked(row, like):
    return {name: row[name] for name in like}


def fleet(outcome, status=0):
    assert outcome.status == status, outcome.stderr
    return outcome.total("nodes")


def job(outcome, status=0):
    assert outcome.status == status, outcome.stderr
    (row,) = outcome.rows("job")
    return picked(row, JOB)


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_in_every_form(ask, form):
    save = FORMS[form]
    for kind, text in samples.FLEETS.items():
        assert fleet(ask("free", saved=[save(text)])) == FLEET, kind
    for kind, text in samples.JOB_LISTS.items():
        assert job(ask("job", "7", saved=[save(text)])) == JOB, kind
    outcome = ask("gpus", saved=[save(samples.EXPORTER)])
    assert (outcome.status, [picked(row, CARD) for row in outcome.rows("cards")]) == (0, [CARD])


def test_standard_input_and_an_awkward_path(ask, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(FORMS["gzip"](NODES))))
    assert fleet(ask("free", "--from", "-")) == FLEET
    (tmp_path / "my nœuds, (1).TXT").write_text(NODES)
    assert fleet(ask("free", "--from", "~/my nœuds, (1).TXT")) == FLEET


def _kube(dump):
    return "".join(dump(samples.kube_list(x)) for x in (samples.KUBE_NODES, samples.KUBE_PODS))


JOINED = {
    "kubectl json": _kube(lambda each: json.dumps(each, indent=4) + "\n"),
    "kubectl yaml": _kube(yaml.safe_dump),
    "json lines": "".join(json.dumps(x) + "\n" for x in samples.KUBE_NODES + samples.KUBE_PODS),
    "other columns": SINFO.rpartition("a2")[0] + "STATE|NODELIST|GRES_USED|GRES\n"
    "drain|a2|gpu:a100:0|gpu:a100:4\n",
    "table, then records": SINFO.rpartition("a2")[0] + node("a2", state="DOWN"),
    "records, then table": node("a1", used="gpu:a100:1") + re.sub("(?m)^a1.*\n", "", SINFO),
    "first line indented": " " + NODES,
    "session": f"$ scontrol show node a1\n{node('a1', used='gpu:a100:1')}$ sinfo --json\n"
    + json.dumps({"nodes": samples.SLURM_NODES[1:]}),
}


@pytest.mark.parametrize("name", JOINED)
def test_no_part_of_a_joined_file_is_lost(ask, name):
    assert fleet(ask("free", saved=[JOINED[name]])) == FLEET


def test_a_part_that_is_not_understood_is_named(ask):
    outcome = ask("free", saved=[f"$ scontrol show node\n{NODES}$ sacct -n\n7|ann|60\n"])
    assert (fleet(outcome, 3), "(part 2) looks like sacct" in outcome.stderr) == (FLEET, True)


def test_several_clusters_in_one_file_stay_apart(ask):
    outcome = ask("free", saved=[f"CLUSTER: east\n{SINFO}\nCLUSTER: west\n{SINFO}"])
    free = [(row["cluster"], row["free"]) for row in outcome.rows("nodes") if row["free"]]
    assert free == [("east", 3), ("west", 3)]


def test_a_name_that_imitates_a_prompt_or_a_record_loses_no_later_job(ask):
    header, first, second = SACCT.splitlines()
    name = "x\n\n\n\n$ ls\nNodeName=a B=c"
    assert job(ask("job", "7", saved=[f"{header}\n{first.replace('x', name)}\n{second}\n"])) == JOB


def _reordered(text):
    return "".join("|".join(line.split("|")[::-1]) + "\n" for line in text.splitlines())


LAYOUTS = {
    "-p": lambda text: text.replace("\n", "|\n"),
    "order": _reordered,
    "lower case": lambda text: text.partition("\n")[0].lower() + "\n" + text.partition("\n")[2],
    "padded": lambda text: text.replace("|", " | "),
    **{mark: lambda text, mark=mark: text.replace("|", mark) for mark in [*",;\t^#", "@@", "|#"]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tables_in_every_layout(ask, layout):
    assert fleet(ask("free", saved=[LAYOUTS[layout](SINFO)])) == FLEET
    for text in (SACCT, SQUEUE):
        assert job(ask("job", "7", saved=[LAYOUTS[layout](text)])) == JOB


@pytest.mark.parametrize(
    "written",
    [
        "1797840600",
        "2026-12-21 08:10:00",
        "2026-12-21T09:10:00+0100",
        "12/21/26 08:10:00",
        "20261221081000",
        "Mon Dec 21 08:10:00 2026",
    ],
)
def test_time_formats(ask, written):
    for kind, text in samples.JOB_LISTS.items():
        saved = text.replace("2026-12-21T08:10:00", written)
        assert job(ask("job", "7", saved=[saved])) == JOB, kind


@pytest.mark.parametrize("written", ["08:10:00", "21 Dec 08:10", "Ystday 08:10"])
def test_a_relative_time_is_refused(ask, written):
    for text in samples.JOB_LISTS.values():
        outcome = ask("job", "7", saved=[text.replace("2026-12-21T08:10:00", written)])
        assert (outcome.status, "SLURM_TIME_FORMAT" in outcome.stderr) == (1, True)


def fixed_width(**cells):
    """As sacct prints it without -P: cut with a plus sign, and padded by bytes."""
    row = {"JobID": "7", "JobName": "café", "Account": "lab", "User": "ann", "State": "COMPLETED"}
    row |= {"Start": "2026-12-21T08:10:00", "End": "2026-12-21T10:10:00", "Elapsed": "02:00:00"}
    row |= {"NodeList": "a1", "AllocTRES": "gres/gpu=2"} | cells
    widths = [19 if name in ("Start", "End") else 10 for name in row]

    def line(texts):
        pairs = zip((text.encode() for text in texts), widths, strict=True)
        return b"".join((t.rjust(w) if len(t) <= w else t[: w - 1] + b"+") + b" " for t, w in pairs)

    return b"\n".join([line(row), line("-" * width for width in widths), line(row.values()), b""])


@pytest.mark.parametrize("name", ["café", "my job", "two\nlines"])
def test_fixed_width_goes_by_position(ask, name):
    saved = fixed_width(JobName=name, Account="")
    assert job(ask("job", "7", saved=[saved])) == JOB | {"name": name}


@pytest.mark.parametrize(
    ("cells", "unknown"),
    [
        ({"User": "annabella.smith"}, {"owner": None}),
        ({"AllocTRES": "cpu=1,gres/gpu=2"}, {"gpu_hours": None}),
        ({"NodeList": "node01,node02"}, {}),
        ({"Elapsed": "00-02:00:00"}, {}),
    ],
    ids=["user", "alloctres", "nodelist", "elapsed"],
)
def test_a_value_that_sacct_cut_is_named_and_unknown(ask, cells, unknown):
    outcome = ask("job", "7", saved=[fixed_width(**cells)])
    assert job(outcome, 3) == JOB | unknown
    assert f"the {next(iter(cells)).lower()} column is cut short" in outcome.stderr
    assert "sacct -a -X -D -P" in outcome.stderr


@pytest.mark.parametrize(
    ("gres", "used", "total", "free"),
    [
        ("gpu:nvidia_a100-sxm4:4", "gpu:nvidia_a100-sxm4:4(IDX:0-3)", 0, 0),
        ("gpu:v100:2,shard:8", "gpu:v100:0(IDX:N/A),shard:2(1/4,1/4)", 2, None),
        ("gpu:h100:8", "gpu:h100:6(IDX:0-2,4-6)", 8, None),
    ],
)
def test_a_value_that_sinfo_cut_is_named_and_never_free(ask, gres, used, total, free):
    rows = [("NODELIST", "STATE", "GRES", "GRES_USED"), ("a1", "mixed", gres, used)]
    rows.append(("c1", "idle", "(null)", "gpu:0"))
    text = "".join("".join(f"{cell:<20.20}" for cell in row) + "\n" for row in rows)
    outcome = ask("free", saved=[text])
    assert picked(fleet(outcome, 3), ("total", "free")) == {"total": total, "free": free}
    assert ("cut short" in outcome.stderr, "show node`" in outcome.stderr) == (True, True)


def test_a_right_aligned_user_is_not_cut_at_its_header(ask):
    text = "   JOBID     NAME     USER ST\n       7   my job    games  R\n"
    assert picked(job(ask("job", "7", saved=[text])), ("name", "owner")) == {
        "name": "my job",
        "owner": "games",
    }


def test_a_missing_column_is_named_with_the_command_that_has_it(ask):
    notes = " ".join(ask("job", "7", saved=["JobID|State\n7|COMPLETED\n"]).json["notes"])
    assert "no column of User or Start or Elapsed or AllocTRES. Save `sacct" in notes


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"PK\x03\x04\x14\x00", "a workbook"),
        (b"\x28\xb5\x2f\xfd\x04", "zstd"),
        (b"SQLite format 3\x00", "a database"),
        (b"\x7fELF\x02\x01\x01" + bytes(9), "binary"),
    ],
    ids=["xlsx", "zstd", "store", "program"],
)
def test_what_is_not_text_is_named(ask, content, said):
    outcome = ask("free", saved=[content])
    assert (outcome.status, said in outcome.stderr) == (1, True)


def test_sinfo_without_gres_is_not_a_cluster_without_gpus(ask):
    assert fleet(ask("free", saved=["NODELIST STATE\na1 idle\n"]))["total"] is None
    assert fleet(ask("free", saved=["NODELIST STATE GRES\na1 idle (null)\n"]))["total"] == 0


def test_a_yaml_key_is_not_a_header(ask):
    text = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: p\nspec:\n  nodeName: a1\n"
    assert fleet(ask("free", saved=[samples.KUBE_YAML, text])) == FLEET


def _listed(outcome):
    assert outcome.status == 0, outcome.stderr
    return sorted((row["id"], row["gpu_hours"]) for row in outcome.rows("workloads"))


def _sacct(name, delimiter, first, user="ann", count=3):
    """Jobs of one GPU for one hour. The second and the last have that name."""
    names = ["x", name, *["x"] * (count - 3), name]
    rows = [
        {"JobID": str(number), "User": user, "State": "COMPLETED", "Start": "2026-12-21T08:00:00"}
        | {"End": "2026-12-21T09:00:00", "AllocTRES": "gres/gpu=1", "JobName": each}
        for number, each in enumerate(names, 1)
    ]
    columns = [first, *(each for each in rows[0] if each != first)]
    lines = [columns, *([row[each] for each in columns] for row in rows)]
    return "".join(delimiter.join(line) + "\n" for line in lines)


DAY = ("--since", "2026-12-21T00:00:00Z", "--until", "2026-12-22T00:00:00Z")
THREE_JOBS = {
    "a user with a domain": _sacct("50% done", ",", "User", "ann@uni.edu"),
    "the same between blanks": _sacct("top10%", " ", "User", "ann@uni.edu"),
    "@ as the delimiter": _sacct("c#", "@", "JobID"),
    "a name like a prompt": _sacct("% used", "|", "JobName"),
    "a line of json": _sacct('x\n{"lr": 1}', "|", "JobID"),
    "a line of yaml": _sacct("x\napiVersion: v1", "|", "JobID"),
    "a line of a script": _sacct("x\necho jobid user", "|", "JobID"),
    "lines like those of -M": _sacct("x\nCLUSTER: a\nCLUSTER: b", "|", "JobID"),
    "an open bracket": _sacct("x[0,1)", ",", "JobName"),
    "the header in the title": "# sacct -o JobID,User,State,Start,End,AllocTRES,JobName\n"
    + _sacct("x", ",", "JobID"),
    "asides": "$ date\nMon Dec 21 2026\n$ sacct -V\nslurm 24.05.1\n$ sacct\n"
    + _sacct("x", "|", "JobID"),
}


@pytest.mark.parametrize("name", THREE_JOBS)
def test_odd_text_costs_no_job(ask, name):
    outcome = ask("workloads", *DAY, saved=[THREE_JOBS[name]])
    assert _listed(outcome) == [("1", 1), ("2", 1), ("3", 1)]


@pytest.mark.parametrize(
    "prompt",
    [
        "ann@login:~/my logs$",
        "ann@uni.edu@login:~$",
        "ann@mac logs %",
        "ann@login ~/logs (main)>",
        "ann@login ~ $",
        "root@login#",
    ],
)
def test_prompts_of_several_shells(ask, prompt):
    assert fleet(ask("free", saved=[f"{prompt} sinfo\n{SINFO}{prompt} "])) == FLEET


@pytest.mark.parametrize(
    "comment", ["x\napiVersion: v1", "x\necho jobid user", "redo StartTime=01/02/2026"]
)
def test_a_comment_in_scontrols_record_costs_no_job(ask, comment):
    first = samples.SHOWN_JOBS.replace("Deadline=N/A", f"Deadline=N/A\n   Comment={comment}")
    assert job(ask("job", "7", saved=[first + shown_job(8)])) == JOB


@pytest.mark.parametrize("below", [samples.EXPORTER, '{"jobs": []}\n'], ids=["metrics", "json"])
def test_short_output_is_not_the_title_of_what_follows(ask, below):
    assert ask("free", saved=[NODES + below]).total("nodes") == FLEET


def test_scontrols_config_may_end_a_joined_file(ask):
    config = "Configuration data as of 2026-12-21T08:00:00\n\nSlurmctld(primary) at c is UP\n"
    assert fleet(ask("free", saved=[JOINED["table, then records"] + config])) == FLEET


def test_json_documents_above_a_prompt_are_all_read(ask):
    text = "".join(json.dumps({"nodes": [each]}) + "\n" for each in samples.SLURM_NODES)
    assert fleet(ask("free", saved=[text + "$ \n"])) == FLEET


def test_rows_of_clusters_under_one_header_are_kept(ask):
    header, first, second = SINFO.splitlines()
    text = f"{header}\nCLUSTER: east\n{first}\nCLUSTER: west\n{second}\n"
    assert fleet(ask("free", saved=[text])) == FLEET


def test_a_mark_in_a_value_is_no_delimiter(ask):
    (row,) = ask("job", "7", "--fields", "JobID,User", saved=["7 ann@uni.edu\n"]).rows("job")
    assert row["owner"] == "ann@uni.edu"


def test_a_value_shorter_than_another_of_its_column_is_whole(ask):
    queue = "JOBID USER ST TRES_ALLOC\n7     ann  R  cpu=1,gres/gpu=2,a=1\n"
    queue += "8     ann  R  cpu=1,mem=16G,node=1,gres/gpu=1\n"
    assert ask("job", "7", saved=[queue]).rows("job")[0]["gpus"] == 2
    nodes = "NODELIST|STATE|GRES|GRES_USED\na1|idle|gpu:t4|gpu:0\na2|idle|gpu:a100:4|gpu:0\n"
    assert fleet(ask("free", saved=[nodes]))["free"] == 1 + 4
