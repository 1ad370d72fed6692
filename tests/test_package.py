"""The package as a user gets it: installed outside the checkout, with only what it declares."""

import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import click
import pytest

from gputally.cli.main import program
from tests.labs.support import free_port, wait_until
from tests.slurm_text import PAGE_ENTRY, node, row, sacct

ROOT = Path(__file__).parent.parent


def pip(*arguments, python=sys.executable):
    command = [sys.executable, "-m", "pip", "--python", python, "--quiet", *arguments]
    subprocess.run(command, check=True)


def new_venv(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Offline, from a folder of wheels."""
    folder = tmp_path_factory.mktemp("package")
    pip("wheel", "--wheel-dir", folder / "wheels", f"{ROOT}[server]")
    offline = ["install", "--no-compile", "--no-index", "--find-links", folder / "wheels"]
    python = new_venv(folder / "venv")
    pip(*offline, "gputally", python=python)
    return folder, python, offline


def run(python, *arguments, cwd):
    command = [python.with_name("gputally"), *arguments]
    return subprocess.run(command, cwd=cwd, env={"HOME": str(cwd)}, capture_output=True, text=True)


def test_the_core_install_and_then_the_server(installed, tmp_path):
    _, python, offline = installed
    for name, text in {"nodes": node(), "jobs": sacct(row(1)), "site.yaml": PAGE_ENTRY}.items():
        (tmp_path / name).write_text(text)
    assert "4 of 4 GPUs free" in run(python, "free", "--from", "nodes", cwd=tmp_path).stdout
    alerts = run(
        python, "alerts", "--preview", "--from", "jobs", "--config", "site.yaml", cwd=tmp_path
    )
    assert "Hello ann," in alerts.stderr
    demo = run(python, "demo", "--no-serve", "--store", "demo.db", cwd=tmp_path)
    assert (demo.returncode, "SIMULATED" in demo.stdout) == (0, True), demo.stderr
    for extra, arguments in (
        ("server", ["serve"]),
        ("postgres", ["ledger", "--store", "postgresql:///x"]),
    ):
        assert f"gputally[{extra}]" in run(python, *arguments, cwd=tmp_path).stderr

    pip(*offline, "gputally[server]", python=python)
    port = free_port()
    serve = [python.with_name("gputally"), "serve", "--store", "demo.db", "--port", str(port)]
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
    folder, _, offline = installed
    python = new_venv(tmp_path / "venv")
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path / "git", f"git+{ROOT.as_uri()}")
    pip(*offline, *(tmp_path / "git").glob("*.whl"), python=python)
    (tmp_path / "nodes").write_text(node())
    assert "4 of 4 GPUs free" in run(python, "free", "--from", "nodes", cwd=tmp_path).stdout
    if os.environ.get("CI"):  # Elsewhere there may be work in progress.
        assert files_in(tmp_path / "venv") == files_in(folder / "venv")


def files_in(venv):
    (package,) = venv.glob("lib/*/site-packages/gputally")
    return {
        file.relative_to(package) for file in package.rglob("*") if "__pycache__" not in file.parts
    }


def leaves(group, path=()):
    for name in group.list_commands(click.Context(group)):
        command = group.get_command(click.Context(group), name)
        yield from (
            leaves(command, (*path, name)) if isinstance(command, click.Group) else [(*path, name)]
        )


def test_every_command_has_an_example(ask, capsys):
    lacking = []
    for words in leaves(program):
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
