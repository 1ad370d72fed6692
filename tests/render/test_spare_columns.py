"""A narrow terminal leaves out spare columns before it cuts names short."""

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
