"""The program without a process of its own: far quicker, for tests of saved input."""

import os
import time

import pytest

from gputally.cli.main import run


@pytest.fixture
def ask(tmp_path, monkeypatch, capsys):
    """`ask("free", saved=[text], config=text)` is `gputally free --from ... -o json`."""
    from tests.conftest import Outcome

    for name in [name for name in os.environ if name.startswith(("GPUTALLY_", "XDG_", "KUBE"))]:
        monkeypatch.delenv(name)
    for name, value in {"HOME": tmp_path, "PATH": tmp_path / "bin", "TZ": "UTC"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    time.tzset()

    def call(*arguments, saved=(), config=None, output="json"):
        words = [os.fspath(each) for each in arguments]
        for number, content in enumerate(saved):
            file = tmp_path / f"saved{number}"
            if isinstance(content, str | bytes):
                file.write_bytes(content.encode() if isinstance(content, str) else content)
            words += ["--from", str(file if isinstance(content, str | bytes) else content)]
        if config is not None:
            (tmp_path / "config.yaml").write_text(config)
            words += ["--config", "config.yaml"]
        status = run([*words, *(["-o", output] if output else [])])
        return Outcome(status, *capsys.readouterr())

    yield call
    monkeypatch.undo()
    time.tzset()
