"""The image's steps without a container engine, with its paths moved into a folder.

The base image and its Debian packages are not fetched: this Python stands in for them. It installs
every dependency anew, so pytest runs this file only when it is named.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from gputally import __version__

ROOT = Path(__file__).parents[2]


def test_the_steps_make_a_program_with_every_extra_that_the_chart_needs(tmp_path):
    text = (ROOT / "Containerfile").read_text().replace("\\\n", "")
    text = re.sub(r"/(tmp|opt|var/lib)/gputally", rf"{tmp_path}\g<0>", text)
    steps = [line.split(" ", 1) for line in text.splitlines() if line[:1].isupper()]
    build = steps[1 : [word for word, _ in steps].index("FROM", 1)]
    building = os.environ | {"PATH": f"{Path(sys.executable).parent}:/usr/bin", "PIP_COMPILE": "0"}
    for word, rest in build:
        if word == "RUN":
            subprocess.run(["/bin/sh", "-ec", rest], env=building, cwd=tmp_path, check=True)
            continue
        assert word == "COPY"
        *sources, target = rest.split()
        Path(target).mkdir(parents=True, exist_ok=True)
        for source in sources:
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, target, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, target)
    shutil.rmtree(tmp_path / "tmp")  # The second stage takes only the venv.

    environment = dict(rest.split("=", 1) for word, rest in steps if word == "ENV")
    last = dict(steps)
    program = json.loads(last["ENTRYPOINT"])

    def output(*command):
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)

    assert __version__ in output(*program, "--version")
    assert "--collect" in output(*program, *json.loads(last["CMD"]), "--help")
    imports = "import psycopg, highspy, gputally.web.server as s; print(s.__file__)"
    assert output("python", "-c", imports).startswith(f"{tmp_path}/opt/gputally/")
