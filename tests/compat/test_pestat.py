import pytest

from tests.slurm_text import node, shown_job

VITALS = {"CPUTot": 16, "CPULoad": "0.36", "FreeMem": 23178, "Partitions": "gpu"}


def lines(outcome):
    assert outcome.status == 0, outcome.stderr
    rows = outcome.stdout.rstrip("\n").split("\n")
    return rows[next(n for n, row in enumerate(rows) if row.startswith("Hostname")) :]


def test_the_layout(ask):
    nodes = node("a02", used="gpu:a100:1", state="ALLOCATED", CPUAlloc=16, **VITALS)
    nodes += node("a03", state="IDLE+DRAIN", CPUAlloc=0, **VITALS)
    nodes += node("a04", state="IDLE+POWERED_DOWN", CPUAlloc=0, **VITALS)
    jobs = shown_job(8, "gres/gpu=1", [("a02", "gpu:a100:1(IDX:0)")], nodes="a02")
    jobs += shown_job(15, "", [("a02", "")], nodes="a02")
    saved = [nodes, jobs, "PartitionName=gpu Default=YES\n"]
    assert lines(ask("pestat", "-G", saved=saved, output=None)) == [
        "Hostname       Partition     Node Num_CPU  CPUload  Memsize  Freemem  GRES/ Joblist",
        " " * 28
        + "State Use/Tot  (15min)     (MB)     (MB)  used  JobID(JobArrayID) User GRES/job | ...",
        "a02                 gpu*   alloc   16  16    0.36     64000    23178   4/1  "
        "8 ann gpu:a100=1 | 15 ann (null)",
        "a03                 gpu*   drain*   0  16    0.36     64000    23178   4/0",
    ]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["-f"], ["full", "hot", "warm"]),
        (["-F"], ["full", "hot"]),
        (["-m", "7000"], ["full"]),
        (["-M7000"], ["hot", "well", "warm"]),
    ],
)
def test_flagged_nodes(ask, flags, expected):
    vitals = {"full": (1, 6000), "hot": (5.1, 60000), "warm": (3.1, 60000), "well": (2.9, 60000)}
    text = "".join(node(name, CPULoad=load, FreeMem=free) for name, (load, free) in vitals.items())
    listed = lines(ask("pestat", *flags, saved=[text], output=None))[2:]
    assert [row.split()[0] for row in listed] == sorted(expected)


@pytest.fixture
def pestat(gputally, busy_slurm):
    def run(*flags):
        outcome = gputally("pestat", *flags, env=busy_slurm.env, prefix=busy_slurm.as_user("games"))
        return {row.split()[0]: row[70:].strip(" *") for row in lines(outcome)[2:]}

    return run


def test_the_counts_that_pestat_gets_wrong(pestat):
    assert pestat("-G") == {
        "a01": "4/3  7 games gpu:a100=2 | 8 mail gpu:a100=1",
        "a02": "4/1  8 mail gpu:a100=1 | 15 news (null)",
        "a03": "4/0",
        "cpu01": "0/0  19+0 mail (null) | 22 news (null) | 23 news (null)",
        "h01": "8/6  6 mail gpu:h100=1 | 7 games gpu:h100=1 | 9 news gpu:h100=2 | "
        "16_0 games gpu:h100=1 | 16_1 games gpu:h100=1",
        "mig01": "6/5  10 games gpu:a100_1g.10gb=2 | "
        "11 mail gpu:a100_3g.40gb=1,gpu:a100_1g.10gb=1 | 19+1 mail gpu:a100=1",
        "plain01": "2/1  14 mail gpu=1",
        "shard01": "2/2  12 news shard:v100=3 | 13 games gpu:v100=1",
    }


def test_filters(pestat):
    assert pestat("-A", "biology", "-a") == {"h01": "9 news(biology)"}
    assert pestat("-j", "15") == {"a02": "8 mail 15 news"}
    assert pestat("-g", "news", "-p", "a100") == {"a02": "15 news"}
    assert pestat("-u", "www-data") == {}
    assert list(pestat("-d", "-w", "a[01-03]")) == ["a01", "a02"]
    assert list(pestat("-t", "drain,alloc")) == ["a02", "a03"]
    assert r"22 news us\x1fsep\ttab\rcr\x1b[31m" in pestat("-N", "-n", "cpu01")["cpu01"]
