from gputally.model.remarks import Remarks
from gputally.model.scheduler import Reply
from gputally.model.window import Window
from gputally.sources.slurm.events import past_nodes
from tests.collect.world import node


def stretches(text, window=None, **today):
    remarks, reply = Remarks(), Reply(source="slurm", kind="events", text=text)
    past = past_nodes([node("n2", **today)], [reply], window or Window(100, 9000), 9000, remarks)
    return [
        (each.start, each.end, bool(each.node.closed_reason)) for each in past
    ], remarks.problems


def test_a_node_counts_from_when_it_joined_and_is_closed_while_drained():
    text = "|50|1000||n1\n|1000|Unknown||n[1-2]\n"
    text += "n2|2000|3000|IDLE+POWERED_DOWN|\nn2|5000|Unknown|DRAIN|\n"
    assert stretches(text, closed_reason="drain") == ([(1000, 5000, False), (5000, 9000, True)], [])


def test_a_state_without_an_event_counts_only_for_the_present():
    assert stretches("", closed_reason="maintenance")[0] == [(100, 9000, False)]
    assert stretches("", Window(8700, 9000), closed_reason="maintenance")[0] == [(8700, 9000, True)]


def test_an_unreadable_event_is_named():
    past, [problem] = stretches("n2|soon\n")
    assert (past, "'n2|soon'" in problem.message) == ([(100, 9000, False)], True)
