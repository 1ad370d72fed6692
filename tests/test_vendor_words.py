"""Outside sources/, compat/ and demo/, a vendor's word may be in a message but not in the logic."""

import ast
import re
from pathlib import Path

import pytest

import gputally

PACKAGE = Path(gputally.__file__).parent
VENDOR = re.compile(
    r"(?i:dcgm_|\bgres\b|(?<![a-z])(?:alloc|req)?tres(?![a-z])|admincomment)"
    r"|nvidia_(?:gpu|smi)_|hami_|cce_gpu|xpum_|(?:nvidia\.com|amd\.com|volcano\.sh|hami\.io)/"
)


def logic_in(source):
    """Names, and strings that are no sentence."""
    for node in ast.walk(ast.parse(source)):
        for field in ("id", "attr", "name", "arg", "value"):
            text = getattr(node, field, None)
            if isinstance(text, str) and " " not in text and VENDOR.search(text):
                yield text


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("busy = name == 'DCGM_FI_DEV_GPU_UTIL'", 1),
        ("run.alloc_tres['gres/gpu']", 2),
        ("key.startswith('volcano.sh/')", 1),
        ("stress = 'Add gres/gpu to AccountingStorageTRES.'", 0),
    ],
)
def test_logic_is_told_from_a_message(source, found):
    assert len(list(logic_in(source))) == found


def test_vendor_words_stop_at_the_sources():
    files = [file.relative_to(PACKAGE) for file in PACKAGE.rglob("*.py")]
    inner = [file for file in files if file.parts[0] not in ("sources", "compat", "demo")]
    assert [(f, word) for f in inner for word in logic_in((PACKAGE / f).read_text())] == []
