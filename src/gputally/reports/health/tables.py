"""The tables of `health`."""

from collections import Counter, defaultdict

from gputally.dataset.base import Dataset
from gputally.dataset.episodes import Episodes
from gputally.model.health import Finding, HealthCheck, Severity
from gputally.model.hostlist import natural_key
from gputally.model.readings import Device, DeviceKind
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.units import counted
from gputally.pipeline.health.findings import EVENTS
from gputally.pipeline.health.hits import Hit
from gputally.sources.schedulers import SYSTEMS

NOT_CHECKED, PARTLY_CHECKED = "not checked", "partly checked"
BRIEF_FINDINGS = 40
BRIEF_HOLDERS = 3
_CLOSE = "To keep new work off the node: "

_FINDINGS = [
    Column("severity", Kind.STATUS),
    Column("cluster", shown=False),
    Column("node"),
    Column("index", label="GPU"),
    Column("uuid", shown=False),
    Column("model", shown=False),
    Column("check", shown=False),
    Column("code", shown=False),
    Column("cause", shown=False),
    Column("first_at", Kind.TIME, "First seen"),
    Column("last_at", Kind.TIME, shown=False),
    Column("onset_known", Kind.FLAG, shown=False),
    Column("ongoing", Kind.FLAG, shown=False),
    Column("times", Kind.COUNT, shown=False),
    Column("detail", Kind.PROSE),
    Column("holders", Kind.HOLDERS, "Held by", optional=True),
    Column("action", Kind.PROSE),
    Column("command", shown=False),
    Column("mark", shown=False),
    Column("marked_at", Kind.TIME, shown=False),
    Column("marked_by", shown=False),
]
_CHECKS = [
    Column("check"),
    Column("status", Kind.STATUS),
    Column("checked", Kind.COUNT),
    Column("not_checked", Kind.COUNT),
    Column("needs", Kind.PROSE, optional=True),
]
_CARDS = [
    Column("node"),
    Column("index", label="GPU"),
    Column("uuid"),
    Column("model"),
    Column("verdict", Kind.STATUS),
    Column("findings", Kind.COUNT),
    Column("not_checked", Kind.PROSE),
]
_NEEDS = {
    HealthCheck.XID: "An XID series, which recent exporters leave out until the first XID",
    HealthCheck.ECC: "Counts of uncorrected ECC errors",
    HealthCheck.ROW_REMAP: "Row remap flags (Ampere and later)",
    HealthCheck.RETIRED_PAGES: "Counts of retired pages (before Ampere)",
    HealthCheck.RECOVERY_ACTION: "The driver's recovery action",
    HealthCheck.TEMPERATURE: "Temperatures",
    HealthCheck.THERMAL_SLOWDOWN: "Clock event reasons",
    HealthCheck.POWER_SLOWDOWN: "Clock event reasons",
    HealthCheck.PCIE: "PCIe replay counts over time",
    HealthCheck.NVLINK: "NVLink error counts over time, on cards with NVLink",
    HealthCheck.NVSWITCH: "NVSwitch error codes, on nodes with a switch",
    HealthCheck.HEALTH_STATUS: "The exporter's health status",
    HealthCheck.STOPPED_REPORTING: "Readings over time, from every card",
    HealthCheck.SLOW_CLOCK: "Clocks over time, in a job with several busy cards",
    HealthCheck.SETTINGS: "Driver, power limit or ECC mode of two like cards",
    HealthCheck.WITHDRAWN: "The card's node, from a scheduler",
}
# Their `first_at` is not that of a first reading.
_UNDATED = (HealthCheck.SETTINGS, HealthCheck.WITHDRAWN)
# A card repairs its memory in one way or the other.
_EITHER = {
    HealthCheck.ROW_REMAP: HealthCheck.RETIRED_PAGES,
    HealthCheck.RETIRED_PAGES: HealthCheck.ROW_REMAP,
}


class HealthTables:
    def __init__(self, data: Dataset, episodes: Episodes, unread_cards: int = 0) -> None:
        """`unread_cards` are listed by a scheduler, and sent no reading."""
        self._data, self._unread_cards = data, unread_cards
        self._episodes = episodes
        self._node_index = episodes.nodes
        outcome = episodes.outcome
        self._findings = sorted(
            outcome.findings,
            key=lambda each: (
                -each.severity.rank,
                self._order(each.device),
                each.first_at,
                each.key,
            ),
        )
        cards = (each for each in outcome.devices if each.hardware is DeviceKind.GPU)
        self._cards = sorted(cards, key=self._order)
        self._checked = dict(outcome.checked)
        switches = self._checked[HealthCheck.NVSWITCH]
        watched = {(each.cluster, each.node) for each in outcome.devices if each.key in switches}
        self._checked[HealthCheck.NVSWITCH] = {
            card.key for card in self._cards if (card.cluster, card.node) in watched
        }
        self._covered = {
            check: self._checked[check] | self._checked[_EITHER.get(check, check)]
            for check in HealthCheck
        }

    def headline(self) -> str:
        counts = Counter(finding.severity for finding in self._findings)
        found = ", ".join(f"{counts[each]:,} {each}" for each in reversed(Severity) if counts[each])
        if not (self._cards or found):
            return "No card was checked: there are no readings."
        made = sum(row["checked"] > 0 for row in self._check_rows())
        return (
            f"{counted(len(self._cards), 'card')}, {counted(len(self._findings), 'finding')}"
            f"{found and f': {found}'}. "
            f"{made} of {len(HealthCheck)} checks had data."
        )

    def all(self) -> list[Table]:
        rows = list(map(self._finding_row, self._findings, self._episodes.hits(self._findings)))
        if any(holder.get("assumed") for row in rows for holder in row["holders"]):
            self._data.remarks.note(
                "Some holders are matched to their card by index or by elimination, which is an "
                "assumption. `gputally doctor` says how to get job labels."
            )
        # The gravest finding of each node comes first.
        commands = {(row["cluster"], row["node"]): row for row in reversed(rows) if row["command"]}
        left_out = len(rows) - BRIEF_FINDINGS
        closed = self._episodes.outcome.repaired
        repaired = list(map(self._finding_row, closed, self._episodes.hits(closed)))
        if closed:
            self._data.remarks.note(
                f"Left out: {counted(len(closed), 'finding')} of cards that were marked repaired. "
                "See `--table repaired`."
            )
        checks = self._check_rows()
        if any(row["not_checked"] for row in checks):
            self._data.remarks.note(
                "Not checked means that there was no data, not that the card is well. "
                "`gputally doctor` lists the metrics to add; `--table cards` shows each card."
            )
        return [
            Table(
                name="findings",
                title="Findings",
                columns=_FINDINGS,
                rows=rows,
                brief=list(map(_brief, rows[:BRIEF_FINDINGS])),
                brief_caption=f"{left_out:,} more: see --table findings." if left_out > 0 else None,
            ),
            Table(
                name="commands",
                title="To keep new work off (gputally runs none of these)",
                columns=[Column("node", shown=False), Column("command", Kind.PROSE, pasted=True)],
                rows=[
                    {"node": row["node"], "command": row["command"]}
                    for row in sorted(commands.values(), key=lambda row: natural_key(row["node"]))
                ],
            ),
            Table(name="checks", title="Checks, in cards", columns=_CHECKS, rows=checks),
            Table(name="cards", title="Cards", columns=_CARDS, rows=self._card_rows(), shown=False),
            Table(name="repaired", title="Repaired", columns=_FINDINGS, rows=repaired, shown=False),
        ]

    def _finding_row(self, finding: Finding, hits: list[Hit]) -> Row:
        device, listed = finding.device, self._node_index.find(finding.device)
        command = self.closing_command(finding)
        return self._card_cells(device) | {
            "severity": str(finding.severity),
            "cluster": listed.snapshot.cluster if listed else device.cluster,
            "check": str(finding.check),
            "code": finding.code,
            "cause": finding.cause,
            "first_at": finding.first_at,
            "last_at": finding.last_at,
            "onset_known": finding.onset_known,
            "ongoing": finding.ongoing,
            "times": max(1, len(finding.moments)),
            "detail": _detail(finding),
            "holders": [
                {
                    "id": each.id,
                    "owner": each.run and each.run.owner,
                    "gpus": each.run and each.run.gpus,
                }
                | ({"assumed": True} if each.assumed else {})
                for each in hits
            ],
            "action": f"{finding.action} {_CLOSE}{command}" if command else finding.action,
            "command": command,
            "mark": finding.mark and str(finding.mark.state),
            "marked_at": finding.mark and finding.mark.at,
            "marked_by": finding.mark and finding.mark.by,
        }

    def closing_command(self, finding: Finding) -> str | None:
        listed = self._node_index.find(finding.device)
        if not (finding.bars_work and listed):
            return None
        if listed.node.closed_reason:  # Slurm would overwrite the operator's own reason.
            self._data.remarks.note(f"{listed.node.name} already takes no new work.")
            return None
        index = finding.device.index
        place = f" on {finding.device.hardware} {index}" if index is not None else ""
        reason = f"gputally: {finding.check} {finding.code}{place}"
        system = listed.snapshot.system
        cluster = self._data.cluster_to_name(system, listed.snapshot.cluster)
        return SYSTEMS[system].how_to_close(cluster, listed.node.name, reason)

    def _unchecked(self, card: Device) -> list[HealthCheck]:
        key = card.key
        return [check for check, cards in self._covered.items() if key not in cards]

    def _check_rows(self) -> list[Row]:
        keys = {card.key for card in self._cards}
        unchecked = {check: len(keys - cards) for check, cards in self._covered.items()}
        unchecked[HealthCheck.STOPPED_REPORTING] += self._unread_cards
        gravest = {finding.check: finding.severity for finding in reversed(self._findings)}
        rows = []
        for check in HealthCheck:
            checked = len(keys & self._checked[check])
            status = "ok" if checked else "not applicable"
            if unchecked[check] or not self._cards:
                status = PARTLY_CHECKED if checked else NOT_CHECKED
            rows.append(
                {
                    "check": str(check),
                    "status": str(gravest.get(check, status)),
                    "checked": checked,
                    "not_checked": unchecked[check],
                    "needs": _NEEDS[check] if unchecked[check] else None,
                }
            )
        return rows

    def _card_rows(self) -> list[Row]:
        own: defaultdict[object, list[Finding]] = defaultdict(list)
        for finding in self._findings:
            device = finding.device
            own[(device.cluster, device.node) if finding.of_node else device.key].append(finding)
        rows = []
        for card in self._cards:
            findings = [*own[card.key], *own[card.cluster, card.node], *own[None, None]]
            unchecked = self._unchecked(card)
            verdict = NOT_CHECKED if len(unchecked) == len(HealthCheck) else "no findings"
            if findings:
                verdict = str(max((each.severity for each in findings), key=lambda s: s.rank))
            rows.append(
                self._card_cells(card)
                | {"verdict": verdict, "findings": len(findings)}
                | {"not_checked": list(map(str, unchecked))}
            )
        return rows

    def _card_cells(self, device: Device) -> Row:
        listed = self._node_index.find(device)
        return {
            "node": listed.node.name if listed else device.node,
            "index": device.index if device.hardware is DeviceKind.GPU else None,
            "uuid": device.uuid,
            "model": device.model,
        }

    @staticmethod
    def _order(device: Device) -> tuple[object, ...]:
        return natural_key(device.node or ""), -1 if device.index is None else device.index


def _detail(finding: Finding) -> str:
    parts = [finding.detail]
    is_event = finding.check in EVENTS
    if finding.device.hardware is DeviceKind.SWITCH:
        parts.insert(0, f"Switch {finding.device.index}:")
    if is_event and len(finding.moments) > 1:
        parts.append(f"At least {len(finding.moments):,} times.")
    if not finding.onset_known and finding.check not in _UNDATED:
        parts.append("It was there at the first reading, so its age is unknown.")
    if finding.ongoing is False:
        parts.append("It is over now.")
    if finding.mark:
        parts.append(f"Marked {finding.mark.state} by {finding.mark.by}.")
    return " ".join(parts)


def _brief(row: Row) -> Row:
    """The command has a table of its own, and a long fault may have hit hundreds of jobs."""
    names = [" ".join(filter(None, (each["id"], each["owner"]))) for each in row["holders"]]
    if (more := len(names) - BRIEF_HOLDERS) > 1:
        names[BRIEF_HOLDERS:] = [f"and {more:,} more"]
    return row | {"holders": ", ".join(names), "action": row["action"].partition(f" {_CLOSE}")[0]}
