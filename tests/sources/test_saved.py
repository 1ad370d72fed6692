import gzip
import json

import pytest

from tests.slurm_text import node, row, sacct

TEXT = sacct(row(1, columns={"JobName": "café"}))


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TEXT.encode()),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("latin-1"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "|\n"),
        TEXT.strip(),
        "$ sacct -P -o JobID,User,State\n\n" + TEXT + "\n" + TEXT,
    ],
    ids=["gzip", "utf-16", "bom", "latin-1", "crlf", "-p", "no newline", "prompt and repeat"],
)
def test_files_as_people_save_them(ask, content):
    outcome = ask("job", "1", saved=[content])
    assert (outcome.status, [(job["name"], job["util_pct"]) for job in outcome.rows("job")]) == (
        0,
        [("café", 10)],
    )


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "is empty"),
        ("Dear diary", "is not output of"),
        (gzip.compress(TEXT.encode())[:-9], "damaged gzip"),
        (json.dumps({"gputally_recording": 99}), "Upgrade gputally"),
        ('{"gputally_recording": 1, "repl', "damaged recording"),
    ],
    ids=["empty", "prose", "cut gzip", "newer", "cut recording"],
)
def test_an_unreadable_file_is_named_and_does_not_sink_the_others(ask, content, said):
    alone, beside = ask("free", saved=[content]), ask("free", saved=[content, node()])
    assert (alone.status, said in alone.stderr, "saved0" in alone.stderr) == (1, True, True)
    assert (beside.status, beside.total("nodes")["free"]) == (3, 4)
