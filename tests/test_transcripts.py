"""The check of the manual's output notices every kind of difference."""

import pytest

from tests.transcripts import output_in_process, replayed

PRINTED = "Title\n\nNode  Free\na01      2\na02      4\n\n* A note.\n"


def page(*shown):
    return "\n".join(["Text.", "```console", "$ gputally free", *shown, "```", ""])


@pytest.mark.parametrize(
    "shown",
    [
        PRINTED.splitlines(),
        ["..."],
        ["Title", "...", "a02      4", "..."],
        ["...", "Node  Free", "a01      2", "...", "* A note."],
    ],
)
def test_true_output_stands(shown):
    assert replayed(page(*shown), lambda _: PRINTED) == page(*shown)


@pytest.mark.parametrize(
    ("shown", "mended"),
    [
        ([], PRINTED.splitlines()),
        (["Title"], PRINTED.splitlines()),
        (["...", "a02      3", "..."], ["...", "a02      4", "..."]),
        (["Node  Free", "..."], ["Title", "..."]),
        (["...", "a02      4"], ["...", "* A note."]),
        (["...", "* A note.", "...", "Title", "..."], ["...", "* A note.", "...", "..."]),
    ],
)
def test_other_output_is_mended(shown, mended):
    assert replayed(page(*shown), lambda _: PRINTED) == page(*mended)


def test_files_are_written_and_a_failing_command_fails_the_page(ask):
    text = "```yaml\n# a.yaml\ndays: 7\n```\n```yaml\n# Add to a.yaml\ndayz: 7\n```\n"
    text += "```console\n$ gputally config check a.yaml\n...\n```\n"
    with pytest.raises(AssertionError, match="exits with 2"):
        replayed(text, output_in_process)
    assert output_in_process("grep -c day a.yaml") == "2\n"
    assert output_in_process("gputally --help | head -n 1").startswith("Usage: gputally")
