"""What every scheduler can be asked, whether it is live, saved or stored."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from gputally.model.fleet import PastedRequest, Placement, Snapshot, Stock
from gputally.model.runs import Ending, Run
from gputally.model.window import Window

if TYPE_CHECKING:
    from gputally.model.advice import Change, NodeLayout
    from gputally.model.autoscalers import Autoscaler, Scaling
    from gputally.model.checks import Check
    from gputally.model.pseudonyms import Pseudonyms
    from gputally.model.usage import Usage
    from gputally.model.waits import WaitReason

SAME_MOMENT_SECONDS = 300  # Outputs that were saved this close together show one state.


class Reply(Struct, kw_only=True, omit_defaults=True):
    """One raw answer of an outside system: what a recording holds and what parsers read."""

    source: str  # slurm, kubernetes or telemetry.
    kind: str  # The source's own word for what was asked.
    text: str
    origin: str = ""  # The command, URL or file, for messages. It holds no secret.
    cluster: str | None = None
    taken_at: float | None = None
    details: dict[str, str] = {}  # Whatever else the parser needs, such as a delimiter.
    # Saved input only: when the samples that were given with it end, and the present.
    sampled_at: tuple[float, ...] | None = None

    def known_until(self, shown_at: float) -> float | None:
        """Until when a saved list of runs from `shown_at` counts as current. None if live."""
        if self.sampled_at is None:
            return None
        soon = (at for at in self.sampled_at if at <= shown_at + SAME_MOMENT_SECONDS)
        return max([shown_at, *soon])


class RunQuery(Struct, frozen=True, kw_only=True):
    """Runs that overlap a window. The other fields save work; more may be returned."""

    window: Window | None  # None only for saved input: all that it holds.
    clusters: tuple[str, ...] = ()  # Empty: those that the scheduler was opened for.
    pools: tuple[str, ...] = ()  # Empty: all.
    owners: tuple[str, ...] = ()  # The same.
    workloads: tuple[str, ...] = ()  # The same.
    detailed: bool = True  # False: names, groups, waiting requests and GPU models may be unknown.
    counts_gpus: bool = True  # False: nothing need be said where their number is not recorded.
    everybodys: bool = False  # Fail if other people's runs may be hidden without a trace.
    # `stored_usage` is going to be asked of most runs that are at least this long. Their
    # `summary` may then come in another form than it was stored in.
    measured_from_seconds: float | None = None


class Scheduler(Protocol):
    """A total failure raises SourceError; a partial one goes to the Remarks given at opening."""

    @property
    def system(self) -> str:
        """Its key in sources/schedulers.py."""

    @property
    def clusters(self) -> tuple[str, ...]:
        """The names that it answers to, as far as they are known without asking."""

    def snapshots(self, *, check_access: bool = False, quotas: bool = False) -> list[Snapshot]:
        """One per cluster. Each option may cost requests: what is open to the viewer; quotas."""

    def history(self, query: RunQuery) -> list[Run]: ...

    def find(self, run_id: str) -> list[Run]:
        """Every run of that job, pod or workload; none if the id is unknown or of another form."""

    def stored_usage(self, runs: Sequence[Run], *, thorough: bool = False) -> list["Usage"]:
        """What the scheduler's side knows of each run's use. `thorough` may be slow per run."""

    def diagnose(self) -> list["Check"]:
        """The scheduler's own lines of `doctor`. A failure is a line, never an exception."""

    def record(self, window: Window, pseudonyms: "Pseudonyms | None") -> list[Reply]:
        """Raw replies without secrets and, with `pseudonyms`, without people's names."""


class Traits(Struct, frozen=True, kw_only=True):
    """How one kind of scheduler differs from another, and the words that its users know."""

    has_accounting: bool  # It keeps ended runs and their summaries, apart from its list of runs.
    reaches_any_cluster: bool  # By name alone, without having been opened for it.
    has_namespaces: bool  # A run's group is one, and anybody there can write its owner's name.
    lists_all_work: bool  # Work without GPUs is among its runs.
    names_cards: bool  # It says which cards a run holds, so an exporter's labels are not vital.
    runs_span_nodes: bool
    reserves_nodes: bool  # For a run that waits, so that only shorter ones may pass it.
    drains_on_faults: bool  # Health checks close its nodes, and closing one ends no run by itself.
    endings: Mapping[str, Ending]  # By Run.state.
    usual_scheduler: str  # Run.scheduler where a site has added no other.

    run_noun: str
    pool_noun: str
    qos_noun: str
    run_title: str  # A run's id at the start of a sentence, as a format.
    id_doubt: str  # Why an id without a slash may not have been found.
    how_to_count: str | None = None  # The output that says how many GPUs are in use.
    without_telemetry: str
    without_labels: str  # What is known of runs that no exporter's label names.
    how_to_label: str
    how_to_unlabel: str
    config_template: str = ""  # Its part of the file that `config init` writes.


class AdviceWriter(Protocol):
    HOW_TO_APPLY: str

    def fraction_schemes(self, snapshot: Snapshot, stock: Stock) -> list[str]: ...

    def change_text(self, change: "Change") -> str: ...

    def overlay(self, change: "Change") -> str | None:
        """The change as a patch for a tool that builds manifests, where there is one."""

    def own_autoscaler(self, workload: str) -> "Autoscaler | None":
        """For a kind of workload that scales itself."""

    def scaling_text(self, change: "Scaling") -> str: ...

    def layout_text(self, layouts: Sequence["NodeLayout"]) -> str: ...


class System(Protocol):
    """What sources/NAME/system.py provides. It reads nothing, so it serves a store too.

    Its commands are only ever shown. They name a cluster if they are given one.
    """

    TRAITS: Traits

    def how_to_ask(self, placement: Placement) -> str:
        """The options or fields with which a user requests that placement."""

    def read_request(self, text: str) -> PastedRequest | None:
        """The reverse. None for text of another form; a mistake raises ValueError."""

    def why_waiting(self, run: Run) -> "WaitReason": ...

    def how_to_close(self, cluster: str | None, node: str, reason: str) -> str:
        """The command with which an operator keeps new work off a node."""

    def how_to_end(self, cluster: str | None, workload: Mapping[str, str]) -> list[str]:
        """The command that ends a workload, from its `id`, `group`, `kind` and `name`."""

    def how_to_release(self, cluster: str | None, workload: Mapping[str, str]) -> list[str]:
        """The same, but a workload that can give up its GPUs and stay is not ended."""

    def other_nodes_note(self, environment: Mapping[str, str]) -> str | None:
        """For a process with this environment, if its job has other nodes too."""

    def advice_writer(self) -> AdviceWriter: ...
