"""Who held each card when, so that a finding can name the jobs that it hit."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct

from gputally.analysis.attribution import Attribution, Claim
from gputally.analysis.figures import devices_held
from gputally.analysis.health.stragglers import Stint
from gputally.analysis.run_usage import namings_in
from gputally.analysis.stays import Stay, Surroundings, label_keys
from gputally.model.health import Finding
from gputally.model.readings import Device
from gputally.model.runs import Run
from gputally.model.telemetry import Chunk


class Tenure(Struct, kw_only=True, gc=False):
    id: str
    run: Run | None  # None where only a label tells of it.
    start: float
    end: float
    assumed: bool = False


class Tenancy:
    def __init__(self, stays: Sequence[Stay], now: float, surroundings: Surroundings) -> None:
        self._attribution = Attribution(stays, now, surroundings)
        self._waiting = sorted(stays, key=lambda stay: -stay.start)
        self._present: list[Stay] = []
        self._settled: dict[Stay, list[Stint]] = {}  # All their cards are known for sure.
        self._scheduled = {key for stay in stays for key in label_keys(stay.run)}
        self._tenures: defaultdict[str, dict[object, Tenure]] = defaultdict(dict)
        self._cards_on: defaultdict[tuple[str | None, str | None], set[str]] = defaultdict(set)

    def add(self, chunk: Chunk) -> list[Stint]:
        """Oldest first. Returns the stints on whole cards in this chunk."""
        while self._waiting and self._waiting[-1].start < chunk.window.end:
            self._present.append(self._waiting.pop())
        for stay in self._present:
            if stay.end < chunk.window.start:
                self._attribution.forget(stay)
                self._settled.pop(stay, None)
        self._present = [stay for stay in self._present if stay.end >= chunk.window.start]
        namings = namings_in(chunk)
        stints = [stint for own in self._settled.values() for stint in own]
        unsettled = [stay for stay in self._present if stay not in self._settled]
        claims = self._attribution.claims(unsettled, chunk.devices, namings)
        for stay, own in groupby(claims, key=lambda claim: claim.stay):
            # One of several is more likely not its card than it is.
            stints += self._place(stay, [claim for claim in own if not claim.one_of_several])
        # Nothing expires a job label, so where the scheduler knows the job, its times count.
        for naming in namings:
            if (name := naming.holder.id) and name not in self._scheduled:
                end = max(naming.last_at + 1, naming.start + naming.seconds)
                tenure = Tenure(id=name, run=None, start=naming.start, end=end)
                self._enter(naming.device, (name, naming.start), tenure)
                if naming.device.instance is None:
                    job = f"{naming.device.cluster}/{name}"
                    stints.append(Stint(naming.device.key, job, naming.start, end))
        return stints

    def hit_by(self, finding: Finding) -> list[Tenure]:
        """A fault of a switch or a whole node hits whoever is on the node."""
        device = finding.device
        cards = {device.card_key}
        if finding.of_node:
            cards = self._cards_on.get((device.cluster, device.node), set())
        hit = [
            tenure
            for card in cards
            for tenure in self._tenures.get(card, {}).values()
            if any(tenure.start <= each.end and each.start < tenure.end for each in finding.moments)
        ]
        return list({each.id: each for each in sorted(hit, key=lambda t: (t.start, t.id))}.values())

    def _place(self, stay: Stay, claims: list[Claim]) -> list[Stint]:
        run = stay.run
        for claim in claims:
            tenure = Tenure(
                id=run.id, run=run, start=stay.start, end=stay.end, assumed=claim.assumed
            )
            self._enter(claim.device, stay, tenure)
        if stay.shares:
            return []
        # The pods of one training job are peers. The tasks of an array are not.
        job = f"{run.cluster}/{run.workload if run.container else run.id}"
        cards = [claim.device.key for claim in claims if claim.device.instance is None]
        stints = [Stint(card, job, stay.settled_at, stay.end) for card in cards]
        if len(cards) == devices_held(run) and not any(claim.assumed for claim in claims):
            self._settled[stay] = stints
        return stints

    def _enter(self, device: Device, key: object, tenure: Tenure) -> None:
        tenures = self._tenures[device.card_key]
        if key not in tenures or tenures[key].assumed:
            tenures[key] = tenure
        self._cards_on[device.cluster, device.node].add(device.card_key)
