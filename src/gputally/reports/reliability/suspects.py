"""Which nodes fail more than their peers by more than chance: docs/reference/reliability.md.

A node's score is the log of a likelihood ratio: its own rate against that of its peers. Chance
gives a score above S at most once in e^S times.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from gputally.model.failures import Attempt, Failure, Place
from gputally.model.runs import Ending
from gputally.model.units import SECONDS_PER_DAY, counted, some_of
from gputally.model.window import Window, joined

FALSE_SUSPICION = 0.05  # At most this share of reports on a sound fleet name any node.
LEAST_FAILURES = 3
LEAST_PEERS = 3  # A node of a rarer model is set against its whole cluster.
_TESTS = 2  # Of each node: failures, and crashes.
_CLEAR = math.log(20)  # Enough for a single question that was put beforehand.
_RATIOS = [1.3**power for power in range(1, 54)]  # Of a node's rate to its peers': up to a million.
_DIGITS = re.compile(r"\d+")

Seconds = Mapping[Place, float]


class Verdict(Struct):
    suspect: bool
    why: str
    blamed: Collection[Failure] = ()  # Those that are taken to be its own.


def busy_seconds(attempts: Iterable[Attempt]) -> dict[Place, float]:
    """For how long each node ran any of them."""
    times = defaultdict(list)
    for each in attempts:
        for place in each.places:
            times[place].append(Window(each.start, each.end))
    return {place: sum(each.seconds for each in joined(own)) for place, own in times.items()}


def peers_of(models: Mapping[Place, str | None]) -> dict[Place, frozenset[Place]]:
    """Each node's peers, itself among them."""
    groups: defaultdict[tuple[str | None, ...], set[Place]] = defaultdict(set)
    for place, model in models.items():
        groups[place[0], model].add(place)
        groups[(place[0],)].add(place)
    peers = {key: frozenset(places) for key, places in groups.items()}
    return {
        place: alike if len(alike := peers[place[0], model]) >= LEAST_PEERS else peers[(place[0],)]
        for place, model in models.items()
    }


def verdicts(
    attempts: Sequence[Attempt],
    failures: Sequence[Failure],
    seconds: Seconds,
    peers: Mapping[Place, frozenset[Place]],
) -> dict[Place, Verdict]:
    """Only of the nodes about which there is something to say."""
    bar = math.log(_TESTS * max(1, len(peers)) / FALSE_SUSPICION)
    local = [each for each in failures if not each.widespread]
    found: dict[Place, Verdict] = {}
    for group in set(peers.values()):
        by_failures = dict(_by_failures(attempts, local, {p: seconds[p] for p in group}, bar))
        by_crashes = dict(_by_crashes(attempts, group, bar))
        both = by_failures | by_crashes | {p: v for p, v in by_failures.items() if v.suspect}
        found |= {place: each for place, each in both.items() if peers[place] == group}
    return found


def _by_failures(
    attempts: Sequence[Attempt], failures: Sequence[Failure], seconds: Seconds, bar: float
) -> Iterator[tuple[Place, Verdict]]:
    """The worst node first. Its failures then no longer count against those that ran beside it."""
    seconds = dict(seconds)
    while failures := [each for each in failures if not seconds.keys().isdisjoint(each.places)]:
        counts = Counter(place for each in failures for place in each.places if place in seconds)
        scores = {p: _score(p, failures, seconds) for p, n in counts.items() if n >= LEAST_FAILURES}
        worst = max(sorted(scores, key=str), key=scores.__getitem__, default=None)
        if worst is None or scores[worst] < bar:
            return
        own = [each for each in failures if worst in each.places]
        beside = {place for each in own for place in each.places if place in scores} - {worst}
        twins = [
            other
            for other in beside
            if scores[worst] - scores[other] < _CLEAR
            and _score(worst, [f for f in failures if other not in f.places], seconds) < bar
        ]
        if twins:
            names = some_of(sorted(name for _, name in (worst, *twins)))
            why = f"One of {names} fails often, but they ran the same jobs."
            yield from ((place, Verdict(False, why)) for place in (worst, *twins))
        elif _is_one_persons(worst, attempts, failures, seconds, bar):
            yield worst, Verdict(False, "Its failures may be due to one person's code.")
        else:
            others = len(failures) - len(own)
            expected = others * seconds[worst] / max(1, sum(seconds.values()) - seconds[worst])
            why = f"{counted(len(own), 'failure')}, where its peers' rate gives {expected:.1f}."
            yield worst, Verdict(True, why, own)
        del seconds[worst]
        failures = [each for each in failures if worst not in each.places]


def _score(place: Place, failures: Sequence[Failure], seconds: Seconds) -> float:
    """Given how many failures there were. One among k nodes says little about each of them."""
    share = max(1, seconds.get(place, 0)) / max(1, sum(seconds.values()))
    sizes = Counter(len(each.places) for each in failures if place in each.places)
    return max(
        sum(count * math.log1p((ratio - 1) / size) for size, count in sizes.items())
        - len(failures) * math.log1p((ratio - 1) * share)
        for ratio in _RATIOS
    )


def _is_one_persons(
    place: Place,
    attempts: Sequence[Attempt],
    failures: Sequence[Failure],
    seconds: Seconds,
    bar: float,
) -> bool:
    """Code can take a node down, by using up its memory. It cannot give a card a critical fault."""
    own = [each for each in failures if place in each.places]
    unproven = [each for each in own if not each.losses]
    owners = Counter(name for f in unproven for name in {a.owner for a in f.attempts} if name)
    owner = max(sorted(owners), key=owners.__getitem__, default=None)
    if owner is None or 2 * owners[owner] <= len(own):
        return False
    theirs = [each for each in unproven if any(a.owner == owner for a in each.attempts)]
    if _score(place, [each for each in failures if each not in theirs], seconds) >= _CLEAR:
        return False
    # The node is still at fault if the same code does well on its peers.
    codes = Counter(_code(a) for each in theirs for a in each.attempts if a.owner == owner)
    [(code, _)] = codes.most_common(1)
    ran = busy_seconds(each for each in attempts if each.owner == owner and _code(each) == code)
    ran = {each: ran[each] for each in ran if each in seconds}
    hit = [each for each in failures if code in map(_code, each.attempts)]
    return _score(place, hit, ran) < bar


def _code(attempt: Attempt) -> tuple[str | None, str]:
    return attempt.owner, _DIGITS.sub("", attempt.runs[0].name or "")


def _by_crashes(
    attempts: Sequence[Attempt], group: Collection[Place], bar: float
) -> Iterator[tuple[Place, Verdict]]:
    """A node can stay up, show no fault, and still break everybody's jobs."""
    by_day = defaultdict(list)
    for each in attempts:
        if len(each.places) == 1 and each.ending in (Ending.CRASHED, Ending.FINISHED):
            [place] = each.places
            if place in group and not each.interrupted:
                by_day[place, each.owner, each.start // SECONDS_PER_DAY].append(each)
    # People try again and again, so of one person's jobs on a node and a day only one counts.
    trials: defaultdict[Place, defaultdict[str | None, list[bool]]]
    trials, usual = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for (place, owner, _), own in by_day.items():
        crashed = own[len(own) // 2].ending is Ending.CRASHED
        trials[place][owner].append(crashed)
        usual[owner].append(crashed)
    rates = {owner: sum(own) / len(own) for owner, own in usual.items()}
    for place, by_owner in trials.items():
        rows = [(sum(own), len(own) * rates[owner], len(own)) for owner, own in by_owner.items()]
        crashes, expected, count = map(sum, zip(*rows, strict=True))
        # It must hold whoever is left out.
        if all(_excess(crashes - c, expected - e, count - n) >= bar for c, e, n in rows):
            people = sum(row[0] > 0 for row in rows)
            why = (
                f"Jobs of {people} people crash here: {crashes} of {count} that were sampled, "
                f"where their record gives {expected:.1f}."
            )
            yield place, Verdict(True, why)


def _excess(seen: float, expected: float, trials: float) -> float:
    """The same score, for a binomial count."""
    if seen < LEAST_FAILURES or seen <= expected + 1e-9:
        return 0
    rest = trials - seen
    return seen * math.log(seen / expected) + (rest and rest * math.log(rest / (trials - expected)))
