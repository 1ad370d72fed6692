"""The package as a user gets it: installed outside the checkout, with only what it declares."""

import os
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path

import pytest

from gputally.cli.program import program
from gputally.cli.reference import leaves
from tests.labs.support import free_port, wait_until
from tests.manual import README, ROOT, commands_in
from tests.slurm_text import PAGE_ENTRY, node, row, sacct

# `gputally demo`, but collecting two days and not thirty: tests/demo/ has the whole month.
SHORT_DEMO = """
from gputally.collect.collector import Collector
whole = Collector.run_once
Collector.run_once = lambda self, sources, since: whole(self, sources, since=since + 28 * 86400)
from gputally.cli.main import main
main()
"""


def pip(*arguments, python=sys.executable):
    command = [sys.executable, "-m", "pip", "--python", python, "--quiet", *arguments]
    subprocess.run(command, check=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """By the README's own line, but offline, from a folder of wheels."""
    folder = tmp_path_factory.mktemp("package")
    builders = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    pip("wheel", "--wheel-dir", folder / "wheels", f"{ROOT}[server]", "pip", *builders)
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder / "wheels"), "PIP_COMPILE": "0"}
    places = {f"PIPX_{name}": str(folder / name.lower()) for name in ("HOME", "BIN_DIR", "MAN_DIR")}
    (line,) = [words for words in commands_in(README) if words[0] == "pipx"]
    environment = os.environ | offline | places | {"PIPX_DEFAULT_BACKEND": "pip"}
    subprocess.run([sys.executable, "-m", *line], cwd=ROOT, env=environment, check=True)
    return folder / "home/venvs/gputally/bin/python", ["--no-index", "-f", folder / "wheels"]


def run(*command, cwd, **env):
    env["HOME"] = str(cwd)
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def test_the_core_install_and_then_the_server(installed, tmp_path):
    python, offline = installed
    script = python.with_name("gputally")
    for name, text in {"nodes": node(), "jobs": sacct(row(1)), "site.yaml": PAGE_ENTRY}.items():
        (tmp_path / name).write_text(text)
    assert "4 of 4 GPUs free" in run(script, "free", "--from", "nodes", cwd=tmp_path).stdout
    alerts = run(
        script, "alerts", "--preview", "--from", "jobs", "--config", "site.yaml", cwd=tmp_path
    )
    assert "Hello ann," in alerts.stderr
    setup = run(script, "setup", "--from", "nodes", "--install", "--root", "site", cwd=tmp_path)
    assert str(script) in (tmp_path / "site/etc/gputally/hooks.conf").read_text(), setup.stderr
    assert "groups:" in (tmp_path / "site/etc/gputally/rules.yaml").read_text()
    demo = run(python, "-c", SHORT_DEMO, "demo", "--no-serve", "--store", "demo.db", cwd=tmp_path)
    assert (demo.returncode, "SIMULATED" in demo.stdout) == (0, True), demo.stderr
    for extra, arguments in (
        ("server", ["serve"]),
        ("postgres", ["ledger", "--store", "postgresql:///x"]),
    ):
        assert f"gputally[{extra}]" in run(script, *arguments, cwd=tmp_path).stderr

    pip("install", "--no-compile", *offline, "gputally[server]", python=python)
    port = free_port()
    serve = [script, "serve", "--store", "demo.db", "--port", str(port)]
    with subprocess.Popen(serve, cwd=tmp_path, env={"HOME": str(tmp_path)}) as server:
        try:
            assert b"imulated" in wait_until(lambda: page(port), "the server", seconds=60)
        finally:
            server.terminate()


def page(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return direct.open(f"http://127.0.0.1:{port}/").read()
    except OSError:
        return None


def test_a_git_url_gives_every_file_that_the_wheel_has(installed, tmp_path):
    """What is not committed, or is ignored, would be missing."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    python, offline = installed
    cloned = tmp_path / "git"  # Only gputally goes here: what it needs is installed already.
    pip("install", *offline, "--no-compile", "--no-deps", "-t", cloned, f"git+{ROOT.as_uri()}")
    (tmp_path / "nodes").write_text(node())
    free = [python, "-m", "gputally", "free", "--from", "nodes"]
    assert "4 of 4 GPUs free" in run(*free, cwd=tmp_path, PYTHONPATH=str(cloned)).stdout
    if os.environ.get("CI"):  # Elsewhere there may be work in progress.
        (whole,) = python.parents[1].glob("lib/*/site-packages/gputally")
        assert files_in(cloned / "gputally") == files_in(whole)


def files_in(package):
    return {
        file.relative_to(package) for file in package.rglob("*") if "__pycache__" not in file.parts
    }


def test_every_command_has_an_example(ask, capsys):
    lacking = []
    for words in (name.split() for name, _ in leaves(program)):
        try:
            text = ask(*words, "--help", output=None).stdout
        except SystemExit:  # The drop-ins' parser leaves by itself.
            text = capsys.readouterr().out
        lacking += [words] * (f"gputally {words[0]}" not in text.partition("\n\n")[2])
    assert lacking == []


def test_completion_and_a_closed_pipe(tmp_path):
    script = Path(sys.executable).with_name("gputally")
    asked = {
        "_GPUTALLY_COMPLETE": "bash_complete",
        "COMP_WORDS": "gputally free --fi",
        "COMP_CWORD": "2",
    }
    assert "plain,--fit" in subprocess.check_output([script], env=asked, text=True)
    (tmp_path / "nodes").write_text("".join(node(f"n{n}") for n in range(3000)))
    line = f"{script} free --all --from nodes | /usr/bin/head -1"
    piped = subprocess.run(["/bin/sh", "-c", line], cwd=tmp_path, env={}, capture_output=True)
    assert (piped.stdout.startswith(b"Free GPUs"), piped.stderr) == (True, b"")
