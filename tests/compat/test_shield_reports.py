import csv
import subprocess

import pytest

from tests.slurm_text import COLUMNS, HOUR, NOW, PAGE_ENTRY, js1, row, sacct, spread

DAY = 24 * HOUR
CPU_ONLY = {"utils": [], "gpus": 0}
ZERO = "zero-util-gpu-hours: {gpu_hours_threshold_user: 1, gpu_hours_threshold_admin: 1}\n"


@pytest.fixture
def shield(ask):
    def run(*flags, jobs=(), saved=None, config="verbose: false"):
        return ask("shield", *flags, saved=[saved or sacct(*jobs)], config=config, output=None)

    return run


def rows(outcome, table=0):
    assert outcome.status == 0, outcome.stderr
    framed = [part for part in outcome.stdout.split("\n\n\n") if "-----" in part][table]
    lines = framed.split("\n")
    dashes = [place for place, line in enumerate(lines) if line.startswith("-----")]
    return [" ".join(line.split()) for line in lines[dashes[1] + 1 : dashes[2]]]


def test_s7_usage_needs_no_mail_settings(shield):
    jobs = [row(1), row(2, "bob", cpus=8, columns={"Partition": "cpu"}, **CPU_ONLY)]
    jobs.append(row(3, "bob", cpus=4, columns={"Cluster": "tiger"}, **CPU_ONLY))
    outcome = shield("--usage-overview", jobs=jobs)
    assert rows(outcome) == ["della 2 360 (75%) 30 (100%)", "tiger 1 120 (25%) 0 (0%)"]
    assert [line for line in rows(outcome, 1) if "- -" not in line] == [
        "della cpu 1 240 (67%) 0 (0%)",
        "della gpu 1 120 (33%) 30 (100%)",
        "tiger gpu 1 120 (100%) 0 (--)",
    ]


def test_usage_by_account(shield):
    lines = [f"lab|{row(1)}", f"lab|{row(2, 'bob', cpus=8)}", f"art|{row(3, 'eve')}"]
    outcome = shield("--usage-by", saved="\n".join([f"Account|{COLUMNS}", *lines, ""]))
    assert rows(outcome) == [
        "della gpu lab 2 360 (75%) 60 (67%)",
        "della gpu art 1 120 (25%) 30 (33%)",
    ]
    assert [line.split()[3] for line in rows(outcome, 1)] == ["eve", "bob", "ann"]


def test_s3_s18_w19_w28_the_largest_jobs(shield):
    jobs = [row(1, "u1", utils=[0]), row(2, "u2", **CPU_ONLY), row(5, "u1", utils=[9])]
    jobs.append(row(3, "u3", utils=[None, None], columns={"State": "NEW_STATE"}))
    outcome = shield("--most-gpus", jobs=jobs)
    assert rows(outcome) == [
        "3 u3 della 2 1 4 NEW_STATE gpu 30 --",
        "1 u1 della 1 1 4 COM gpu 30 0%",
    ]
    assert outcome.stderr == ""


def test_s16_s17_odd_records_count_rightly(shield):
    never = {"Start": "None", "NodeList": "None assigned", "AllocTRES": "", "ElapsedRaw": 0}
    jobs = [
        row(1, columns={"JobName": "ls | grep x", "State": "CANCELLED by 20001"}),
        row(2, columns={"TimelimitRaw": "UNLIMITED"}, **CPU_ONLY),
        row(3, columns=never | {"State": "CANCELLED", "TimelimitRaw": "Partition_Limit"}),
    ]
    assert rows(shield("--jobs-overview", jobs=jobs)) == ["ann della 2 1 1 1 1 0 0 0 0 240 30 gpu"]


def test_w22_a_job_waits_in_several_partitions_or_is_not_eligible(shield):
    lines = [
        "JobID|User|Cluster|Partition|QOS|State|Submit|Eligible|NNodes",
        f"1|ann|della|gpu,mig|short|PENDING|{NOW - 5 * DAY}|{NOW - 4 * DAY}|2",
        f"2|bob|della|gpu|short|PENDING|{NOW - 6 * DAY}|Unknown|1",
        f"3_[1-9]|eve|della|gpu|short|PENDING|{NOW - 7 * DAY}|Unknown|1",
        f"4|joe|della|gpu|short|PENDING|{NOW - 2 * DAY}|Unknown|1",
    ]
    assert rows(shield("--longest-queued", saved="\n".join(lines))) == [
        "2 bob della 1 short gpu 6 --",
        "1 ann della 2 short gpu,mig 5 4",
    ]


def test_w5_w19_w25_what_cannot_be_judged_is_counted(shield):
    jobs = [row(1, utils=[0]), row(2, columns={"AdminComment": "moved by hand"})]
    jobs += [row(3, without=["gpu_utilization"]), row(4, utils=[0, None])]
    outcome = shield("--zero-util", jobs=jobs, config=ZERO)
    assert rows(outcome) == ["1 ann 30 1 1 0"]
    assert "2 jobs not judged (90 GPU-hours): utilisation was not measured" in outcome.stdout
    assert "1 job not judged (30 GPU-hours): its AdminComment is not" in outcome.stdout


def test_w19_a_missing_template_or_empty_log_costs_only_its_own_entry(shield, smtp, tmp_path):
    (tmp_path / "violations/gpu_model_too_powerful").mkdir(parents=True)
    (tmp_path / "violations/gpu_model_too_powerful/bob.csv").touch()
    config = smtp.config + ZERO.replace("}", ", email_file: gone.txt}") + PAGE_ENTRY
    jobs = [row(1, utils=[0]), row(2, "bob")]
    outcome = shield(
        "--zero-util", "--gpu", "--email", "--no-emails-to-a", jobs=jobs, config=config
    )
    assert (outcome.status, smtp.recipients) == (3, ["bob@example.org"])


def test_w9_strict_start_leaves_a_time_ratio_whole(shield):
    entry = "excessive-time-gpu: {absolute_thres_hours: 0, overall_ratio_threshold: 1}"
    job = row(1, seconds=240 * HOUR, columns={"TimelimitRaw": 480 * 60})
    start = subprocess.getoutput(f"/bin/date -u -d @{NOW - 49 * HOUR} +%FT%T")
    outcome = shield("--excessive-time-gpu", "-s", "-S", start, jobs=[job], config=entry)
    assert rows(outcome) == ["ann 48 48 0.50 0.50 0.50 1 1 0"]


def test_show_all_users_lists_more_and_mails_no_more(shield, smtp):
    entry = "low-gpu-efficiency: {eff_thres_pct: 25, absolute_thres_hours: 1, show_all_users: yes}"
    jobs = [row(1, columns={"JobName": "interactive"}), row(2, "bob", utils=[90] * 3)]
    outcome = shield("--low-gpu", "--email", jobs=jobs, config=smtp.config + entry)
    assert rows(outcome) == ["1 bob 90 75 90 1 0 4.0 1.00 0", "2 ann 30 25 10 1 1 4.0 1.00 1 (0)"]
    assert smtp.recipients == ["ann@example.org"]


def test_work_is_done_in_a_fixed_order_and_a_flag_without_an_entry_does_nothing(shield, smtp):
    config = f"{smtp.config}report-emails: [boss@example.org]\n{PAGE_ENTRY}{ZERO}"
    flags = ["--most-cores", "--gpu-model", "--zero-util", "--low-cpu", "--report"]
    outcome = shield(*flags, jobs=[row(1), row(2, utils=[0]), spread(3)], config=config)
    for text in (outcome.stdout, smtp.text()):
        places = [text.index(each) for each in ("at 0% Util", "Too Powerful", "Most CPU-Cores")]
        assert places == sorted(places)
    assert (outcome.status, smtp.recipients) == (0, ["boss@example.org"])


def test_check_reads_the_folder_that_job_defense_shield_wrote(shield, tmp_path):
    folder = tmp_path / "logs/excessive_time_limits_gpu"
    folder.mkdir(parents=True)
    sent = subprocess.getoutput("/bin/date -u '+%m/%d/%Y %T'")
    (folder / "ann.lee.csv").write_text(f"Email-Sent,Cluster,Alert-Partitions\n{sent},della,gpu\n")
    flags = ["--excessive-time-gpu", "--most-gpus", "--check"]
    text = shield(*flags, config="violation-logs-path: logs").stdout
    said = ("EXCESSIVE TIME LIMITS (GPU) (EMAILS SENT)", "\nann.lee ", "X: 1", "sends no mail")
    assert [each for each in said if each not in text] == []


def test_dump_files_hide_the_owners(shield, tmp_path):
    shield("--dump-files", jobs=[row(1, "zoe"), row(2, columns={"JobName": "=1+1"}), row(3, "zoe")])
    raw, derived = ([*csv.DictReader((tmp_path / f"DEBUG_{n}.csv").open())] for n in ("RAW", "DF"))
    assert [each["owner"] for each in raw + derived] == ["u0", "u1", "u0"] * 2
    assert (derived[1]["name"], derived[1]["util_pct"]) == ("'=1+1", "10.0")


@pytest.fixture(scope="module")
def database(slurm):
    """Jobstats' own table, in the lab's MariaDB."""

    def sql(text):
        client = ["/usr/bin/mariadb", "--no-defaults", f"--socket={slurm.folder}/run/db.sock", "-N"]
        return subprocess.check_output(client, input=text, text=True).strip()

    sql(f"""
        create database jobstats; use jobstats;
        create table job_summary (id int auto_increment primary key, cluster varchar(40),
            jobid bigint, admin_comment longtext, total_time float, gpus int,
            created_at timestamp default now(), updated_at timestamp null, unique (cluster, jobid));
        insert into job_summary (cluster, jobid, admin_comment, created_at) values
            ('della', 15, '{js1([0])}', now()), ('tiger', 2, '{js1([0])}', now()),
            ('della', 3, '{js1([0])}', '2020-01-01');
        grant select on jobstats.* to reader@localhost identified by 's3cret';""")
    yield {"enabled": True, "host": "127.0.0.1", "port": int(sql("select @@port"))}
    sql("drop database jobstats; drop user reader@localhost")


@pytest.fixture
def external(shield, tmp_path):
    def run(settings):
        # W31: were the file run, it would end the program.
        (tmp_path / "config.py").write_text(f"raise SystemExit(9)\nEXTERNAL_DB_CONFIG = {settings}")
        jobs = [row(n, columns={"AdminComment": ""}) for n in ("1_5", 2, 3)] + [row(4, utils=[0])]
        config = f"use-external-db: true\njobstats-config-path: {tmp_path}\n{ZERO}"
        return shield("--zero-util", jobs=jobs, config=config)

    return run


def test_summaries_come_from_the_external_table(external, database, tmp_path):
    """Not from another cluster's job of that number, nor from an older job's."""
    (tmp_path / "my.cnf").write_text("[client]\nuser = reader\npassword = 's3cret'\n")
    for login in ({"user": "reader", "password": "s3cret"}, {"config_file": "my.cnf"}):
        assert rows(external(database | login)) == ["1 ann 60 2 1_5,4 0"]


def test_a_closed_or_disabled_database_is_said(external, database):
    outcome = external(database | {"user": "reader", "password": "wr0ng"})
    assert (outcome.status, "job_summary" in outcome.stderr) == (3, True)
    assert "wr0ng" not in outcome.stdout + outcome.stderr
    assert "read from AdminComment" in external({"enabled": False}).stdout
