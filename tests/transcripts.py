"""The manual's `console` blocks: runs their commands, and gives each page with today's output."""

import difflib
import io
import re
import shlex
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from gputally.cli.main import run
from tests.manual import BLOCK, COMMAND

LEFT_OUT = "..."
FILE_NAME = re.compile(r"# (?:Add to )?([\w./-]+\.\w+)\n")


def replayed(page_text, output_of):
    """The page as it should read. Files that it shows are written to the current folder."""

    def command(match):
        line, shown = match[1], match[2].splitlines()
        lines = excerpt(shown, output_of(line.replace("\\\n", " ")).splitlines())
        return "".join(f"{each}\n" for each in (f"$ {line}", *lines))

    def block(match):
        language, text = match.groups()
        if language == "console":
            return f"```console\n{COMMAND.sub(command, text)}```"
        if language == "yaml" and (named := FILE_NAME.match(text)):
            with Path(named[1]).open("a" if text.startswith("# Add to") else "w") as file:
                file.write(text)
        return match[0]

    return BLOCK.sub(block, page_text)


def excerpt(shown, printed):
    """For each stretch of `shown` between lines of dots, the one of `printed` that is most like it.

    So it equals `shown` only if each stretch was printed, in that order.
    """
    printed = [line.rstrip() for line in printed]
    if LEFT_OUT not in shown:
        return printed
    stretches = [[]]
    for line in shown:
        stretches.append([]) if line == LEFT_OUT else stretches[-1].append(line)
    first, *middle, last = stretches
    lines, at = printed[: len(first)], len(first)
    for stretch in middle:
        starts = range(at, max(at, len(printed) - len(stretch)) + 1)
        start = max(starts, key=lambda n: _likeness(stretch, printed[n : n + len(stretch)]))
        at = start + len(stretch)
        lines += [LEFT_OUT, *printed[start:at]]
    return [*lines, LEFT_OUT, *printed[max(at, len(printed) - len(last)) :]]


def _likeness(shown, printed):
    pairs = zip(shown, printed, strict=False)
    return sum(difflib.SequenceMatcher(None, a.split(), b.split()).ratio() for a, b in pairs)


def output_in_process(line):
    """What a terminal shows of a `gputally` command. A pipe or a redirection goes to the shell."""
    own, *rest = re.split(r" (?=[|>] )", line, maxsplit=1)
    program, *words = shlex.split(own, comments=True)
    if program != "gputally":
        return _shell(line)
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err):
        status = run(words)
    stdout, stderr = (each.buffer.getvalue().decode() for each in (out, err))
    assert status == 0, f"`{line}` exits with {status}:\n{stderr}"
    return (_shell(f"cat {rest[0]}", stdout) if rest else stdout) + stderr


def _shell(line, stdin=""):
    return subprocess.check_output(
        line, shell=True, input=stdin, text=True, env={"PATH": "/usr/bin:/bin"}
    )
