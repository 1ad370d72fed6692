"""What a narrow terminal leaves out, moves, cuts and wraps."""

import pytest

from gputally.model.report import Column, Kind, Report, Table
from gputally.render.terminal import Terminal

COLUMNS = [Column("name"), Column("kind", spare=2), Column("model", spare=1)]
COLUMNS.append(Column("gpus", Kind.COUNT))
ROW = {"name": "llm-pretraining", "kind": "PyTorchJob", "model": "h100", "gpus": 8}


@pytest.mark.parametrize(
    ("width", "cells", "left_out"),
    [
        (None, ["llm-pretraining", "PyTorchJob", "h100", "8"], None),
        (40, ["llm-pretraining", "PyTorchJob", "h100", "8"], None),
        (39, ["llm-pretraining", "h100", "8"], "Kind."),
        (27, ["llm-pretraining", "8"], "Model, Kind."),
    ],
)
def test_the_highest_spare_goes_first_and_is_named(width, cells, left_out):
    table = Table(name="t", title="T", columns=COLUMNS, rows=[ROW])
    text = Terminal(width=width).render(Report(name="r", title="R", as_of=0, tables=[table]))
    assert cells in [line.split() for line in text.splitlines()]
    assert (" ".join(text.split()).partition("also shows: ")[2] or None) == left_out


def shown(columns, row, width, **more):
    table = Table(name="t", title="T", columns=columns, rows=[row])
    report = Report(name="r", title="R", as_of=0, tables=[table], **more)
    return Terminal(width=width).render(report).splitlines()[2:]


def test_without_spares_columns_go_from_the_right_but_the_status_stays():
    columns = [Column("id"), *(Column(name * 9, Kind.COUNT) for name in "abc")]
    row = {"id": "7", "a" * 9: 1, "b" * 9: 2, "c" * 9: 3, "status": "ok"}
    lines = shown([*columns, Column("status", Kind.STATUS)], row, 32)
    assert lines[2].split() == ["7", "1", "2", "ok"]
    assert " ".join(lines[3:]) == "A wider terminal, or `--table t -o csv`, also shows: Ccccccccc."


def test_holders_wrap_between_one_another():
    row = {"node": "a07", "holders": "4711 ann, 4712_7 bob, 4713 eve"}
    lines = shown([Column("node"), Column("holders", Kind.HOLDERS)], row, 24)
    assert [line[6:] for line in lines[2:]] == ["4711 ann,", "4712_7 bob,", "4713 eve"]


def test_a_sentence_and_a_command_go_under_their_row_and_the_command_is_whole():
    command = "sbatch --partition=large --gres=gpu:h100:2 --cpus-per-task=8"
    columns = [Column("node"), Column("ask", Kind.PROSE, pasted=True)]
    assert shown(columns, {"node": "h1", "ask": command}, 30)[2:] == ["h1", f"    {command}"]
    row = {"node": "h1", "why": "The card fell off the bus twice today."}
    lines = shown([columns[0], Column("why", Kind.PROSE)], row, 30)
    assert lines[2:] == ["h1", "    The card fell off the bus", "    twice today."]


def test_a_name_is_cut_in_its_middle():
    assert shown([Column("name")], {"name": "pretraining-large-worker-17"}, 20)[3:] == [
        "pretrainin…worker-17"
    ]


def test_notes_wrap_by_columns_and_never_inside_a_command():
    notes = ["Now run `gputally job 1234 --watch` there.", "訓練" * 6]
    assert shown([Column("id")], {"id": "7"}, 20, notes=notes)[5:] == [
        "* Now run",
        "  `gputally job 1234 --watch`",
        "  there.",
        "* 訓練訓練訓練訓練訓",
        "  練訓練",
    ]


@pytest.mark.parametrize(("columns", "wraps"), [("80", True), ("", False), ("0", False)])
def test_columns_holds_in_a_pipe_and_for_errors(ask, monkeypatch, columns, wraps):
    monkeypatch.setenv("COLUMNS", columns)
    saved = ["JobID|User|State|Elapsed|AllocTRES\n1|ann|COMPLETED|01:00:00|gres/gpu=1\n"]
    for text in (ask("job", "1", saved=saved, output=None).stdout, ask("free").stderr):
        assert all(len(line) <= 80 or line.strip()[0] == "`" for line in text.splitlines()) is wraps
