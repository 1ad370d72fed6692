import pytest
from ClusterShell.NodeSet import NodeSet
from hypothesis import given
from hypothesis import strategies as st

from gputally.model.hostlist import expand_hosts, fold_hosts


@pytest.mark.parametrize(
    "text", ["a[01-03,07],b[8-10]", "r[1-2]n[01-02]", "n[098-101]", "node[01-10]-int"]
)
def test_agrees_with_clustershell(text):
    assert sorted(expand_hosts(text)) == sorted(NodeSet(text))


def test_the_written_order_is_kept():
    assert expand_hosts("h1,a[2,1]") == ("h1", "a2", "a1")


@pytest.mark.parametrize("text", ["n[1-99999999999]", "a[1-9999]b[1-9999]", "n[1", "n[3-1]", "n[]"])
def test_refused(text):
    with pytest.raises(ValueError, match="host list"):
        expand_hosts(text)


@given(st.sets(st.from_regex(r"[ab](-[0-9]x)?[0-9]{0,3}", fullmatch=True)))
def test_folding_loses_nothing(hosts):
    assert sorted(expand_hosts(fold_hosts(hosts))) == sorted(hosts)
