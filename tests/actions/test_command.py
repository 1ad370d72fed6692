"""`run` is transparent: streams, environment, signals and exit status."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.labs.nvml import Gpu

RUN = [sys.executable, "-m", "gputally", "run", "--"]

# Names each signal as it comes, and leaves on SIGUSR2.
LISTENER = """
import signal, sys
wanted = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
    print(number.name, flush=True)
while late := signal.sigtimedwait(wanted, 0.4):
    print(signal.Signals(late.si_signo).name, flush=True)
sys.exit(5)
"""


@pytest.fixture
def env(nvml, tmp_path):
    nvml.show(Gpu("GPU-a", util=0))
    return nvml.env | {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}


@pytest.fixture
def start(env):
    started = []

    def run(*words, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(words, env=env, start_new_session=True, **streams | options)
        started.append(process)
        return process

    yield run
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def shell(script, env):
    """`run` stands for the whole gputally command in the script."""
    words = ["bash", "-c", f'run() {{ "{sys.executable}" -m gputally run "$@"; }}\n{script}']
    return subprocess.run(words, env=env, capture_output=True, timeout=60, check=False)


def test_input_and_output_pass_through_untouched(env):
    data = bytes(range(256)) * 1000
    done = subprocess.run([*RUN, "cat"], env=env, input=data, capture_output=True, check=True)
    assert done.stdout == data
    assert b"GPU use of cat" in done.stderr


def test_options_after_the_program_are_the_programs(env):
    done = shell("run printf '%s|' -o json --help -- '' $'\\xff'", env)
    assert done.stdout == b"-o|json|--help|--||\xff|"


def test_the_environment_gains_only_the_mark(env):
    done = subprocess.run([*RUN, "env"], env=env, capture_output=True, text=True, check=True)
    seen = dict(line.split("=", 1) for line in done.stdout.splitlines())
    assert seen.pop("GPUTALLY_RUN_MARKS")
    assert seen == env


def test_open_files_and_signal_handling_are_as_without_it(env):
    look = """sh -c 'ls /proc/$$/fd; exec grep -E "^Sig(Blk|Ign)" /proc/self/status' 7</dev/null"""

    def seen(script):
        *files, _, blocked, _, ignored = shell(script, env).stdout.split()
        return files, blocked, int(ignored, 16) & (2**31 - 1)  # Higher ones are glibc's own.

    assert seen(f"trap '' HUP; run {look}") == seen(f"trap '' HUP; {look}")


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("run sh -c 'exit 3'", 3),
        ("run sh -c 'kill -KILL $$'", 137),
        ("run no-such-program", 127),
        ("run ''", 127),
        ("run /etc/passwd", 126),
        ("echo 'exit $1' > ~/s; chmod +x ~/s; run ~/s 9", 9),
        ("trap '' CHLD; run sh -c 'exit 4'", 4),
        ("run sh -c 'exit 4' 2>&-", 4),
        ("run sh -c 'exit 4' >&- <&-", 4),
        ("run sh -c 'exit 4' 2>/dev/full", 4),
        ("run --report /no/such/folder sh -c 'exit 4'", 4),
        ("run --sort nothing sh -c 'exit 4'", 4),
        ("echo 'a: [' > ~/c; run --config ~/c sh -c 'exit 4'", 4),
        ("run", 2),
    ],
)
def test_exit_status(env, script, status):
    done = shell(script, env)
    assert (done.returncode, done.stdout) == (status, b"")
    assert b"Traceback" not in done.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to gputally", "to the group"])
@pytest.mark.parametrize("before", [[], ["setsid"]], ids=["same group", "own group"])
def test_each_signal_arrives_once(start, send, before):
    process = start(*RUN, *before, sys.executable, "-c", LISTENER)
    assert process.stdout.readline() == "ready\n"
    os.kill(process.pid, signal.SIGHUP)  # Once this has come through, gputally is listening.
    assert process.stdout.readline() == "SIGHUP\n"
    for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM):
        send(process.pid, number)
        assert process.stdout.readline() == f"{number.name}\n"
    os.kill(process.pid, signal.SIGUSR2)
    late, report = process.communicate(timeout=30)
    assert (process.returncode, late) == (5, "")
    assert "Exit status 5" in report
    assert "nvml:" not in report


def test_a_job_killed_at_its_time_limit_still_gets_its_report(start):
    process = start(*RUN, "sh", "-c", "echo ready; exec sleep 60")
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGTERM)
    assert "Exit status 143" in process.communicate(timeout=30)[1]
    assert process.returncode == 143


def test_the_command_reads_the_terminal_and_ctrl_c_ends_both(start):
    keyboard, terminal = pty.openpty()
    script = "read word </dev/tty; echo $word; exec sleep 60"
    own_terminal = f'exec "$@" <{os.ttyname(terminal)}'  # A session leader adopts what it opens.
    process = start("sh", "-c", own_terminal, "sh", *RUN, "sh", "-c", script)
    os.write(keyboard, b"typed\n")
    assert process.stdout.readline() == "typed\n"
    os.write(keyboard, b"\x03")
    assert "Exit status 130" in process.communicate(timeout=30)[1]
    assert process.returncode == -signal.SIGINT
    os.close(keyboard)
    os.close(terminal)
