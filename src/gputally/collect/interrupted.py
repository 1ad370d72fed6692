"""Lists the interrupted runs of a store from before format 3. New ones are listed as they come."""

from gputally.collect.writer import ClusterWriter
from gputally.dataset.interruptions import is_interrupted
from gputally.store.interrupted import list_interrupted


def fill(writer: ClusterWriter) -> None:
    if writer.state.lists_interrupted:
        return
    for runs in writer.reader.runs.batches():
        with writer.writing():
            list_interrupted(writer.store, writer.cluster, runs, is_interrupted)
    with writer.writing():
        writer.state.lists_interrupted = True
