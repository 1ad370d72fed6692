"""A seeded, simulated site with every case that makes hours hard to count.

Two things keep the true sums exact, so that the tests need next to no tolerance:

- Use changes, and exporters go down and come back, only at five-minute marks. A window may then
  cut a five-minute bucket anywhere.
- A run starts early enough in a bucket for its first own sample to lie in it too. That sample
  stands for the run's first 30 s (docs/reference/telemetry.md), and so has their true value. No run
  starts just before its exporter comes back, since that sample also bridges a missed scrape.
"""

import itertools
import random
from math import inf

from tests.simulated_site import HOUR, KUBERNETES, MINUTE, SLURM, T0, Node, Run, Site

BUCKET_SECONDS = 5 * MINUTE
SECONDS = 4 * HOUR
_LATEST_START_SECONDS = 200  # Into a bucket.
_PEOPLE = [("ann", "physics"), ("bob", "physics"), ("cat", "bio")]


def random_site(seed, start=T0, *, late_labels=False):
    """With an even seed, runs start and end on the exporters' beat, and no sample is stale."""
    return _Maker(seed, start, late_labels).site()


def random_windows(site, seed):
    """The whole time, and three adjoining parts of it that are cut at any second."""
    chance = random.Random(f"windows {seed}")
    third = (site.now - site.start) // 3
    cuts = [site.start + n * third + chance.randrange(third // 2) for n in range(3)]
    cuts.append(site.now - chance.randrange(third // 4))
    return [(site.start, site.now), *itertools.pairwise(cuts)]


def random_passes(site, seed):
    """When each pass of `collect` ends. Two are under a bucket apart."""
    chance = random.Random(f"passes {seed}")
    ends = chance.sample(range(site.start + 10 * MINUTE, site.now - 10 * MINUTE), 3)
    return sorted([*ends, ends[0] + chance.randrange(1, BUCKET_SECONDS), site.now])


class _Maker:
    def __init__(self, seed, start, late_labels):
        self.chance, self.late_labels = random.Random(seed), late_labels
        self.start, self.now = start, start + SECONDS
        self.step_seconds = self.chance.choice([30, 60])
        self.on_the_beat = seed % 2 == 0
        self.numbers = itertools.count(101)

    def site(self):
        a1, a2 = (self.node(name, SLURM, "gpu", "a100", 2) for name in ("a1", "a2"))
        sole = self.node("h1", SLURM, "large", "h100", 2)
        dark = Node("h2", SLURM, "large", "h100", 1, gaps=[(0, inf)])
        mig = self.node("m1", SLURM, "mig", "a100", 1, mig=("4g.40gb", "1g.10gb"))
        whole = self.node("k1", KUBERNETES, "train", "h100", 2)
        sliced = self.node("k2", KUBERNETES, "notebooks", "t4", 1, time_slices=4)
        kube_mig = self.node("k3", KUBERNETES, "serve", "a100", 1, mig=("3g.40gb", "2g.20gb"))
        runs = [
            *self.labelled([a1.devices[0], a2.devices[0]], summaries=True),
            *self.labelled(a1.devices[1:], summaries=True),
            *self.labelled(a2.devices[1:], summaries=True),
            *self.sole_tenants(sole),
            *self.summary_only(dark),
            *self.labelled(mig.devices),
            *self.labelled(whole.devices[:1], parent="Job/tune"),
            *self.labelled(whole.devices[1:], parent=self.chance.choice(["Job/tune", None])),
            *self.sharers(sliced),
            *self.labelled(kube_mig.devices[:1], parent="StatefulSet/embed"),
        ]
        nodes = [a1, a2, sole, dark, mig, whole, sliced, kube_mig]
        stale_seconds = 0 if self.on_the_beat else self.chance.randrange(1, 30)
        return Site(nodes, runs, self.start, self.now, self.step_seconds, stale_seconds)

    def node(self, *facts, **more):
        """Its exporter is down once, for 5 to 40 minutes."""
        down = self.start + self.chance.randrange(1, SECONDS // BUCKET_SECONDS) * BUCKET_SECONDS
        gap = down, down + self.chance.randint(1, 8) * BUCKET_SECONDS
        return Node(*facts, **more, gaps=[gap])

    def labelled(self, devices, *, summaries=False, **more):
        for start, end in self.intervals(devices):
            run = self.run(devices, start, end, **more)
            if summaries and self.chance.random() < 0.6:
                self.add_summary(run)
            if self.late_labels:
                run.label_delay_seconds = self.chance.uniform(0.1, 0.4) * (
                    min(end, self.now) - start
                )
            yield run

    def sole_tenants(self, node):
        """One after another, on the whole node or on one card. No label names them."""
        for start, end in self.intervals(node.devices):
            devices = self.chance.choice([node.devices, node.devices[:1], node.devices[1:]])
            yield self.run(devices, start, end, label_delay_seconds=inf)

    def summary_only(self, node):
        for number, (start, end) in enumerate(self.intervals(node.devices)):
            run = self.run(node.devices, start, end)
            if number != 1:
                self.add_summary(run)
            yield run

    def sharers(self, node):
        """Up to three at once. The exporter has only the card's use, and names some of them."""
        util = self.util(1, 100)
        for parent in ("StatefulSet/notebook", "StatefulSet/notebook", None):
            for start, end in self.intervals(node.devices):
                delay = self.chance.choice([0, 0, inf])
                run = self.run(node.devices, start, end, parent=parent, label_delay_seconds=delay)
                run.util, run.mem_gib = util, 2
                yield run

    def run(self, devices, start, end, *, parent=None, **more):
        number = next(self.numbers)
        name = str(number) if devices[0].node.cluster == SLURM else f"pod-{number}"
        owner, group = _PEOPLE[0] if parent else self.chance.choice(_PEOPLE)
        util = self.util(1, 100)
        return Run(name, devices, start, end, util, owner=owner, group=group, parent=parent, **more)

    def add_summary(self, run):
        """Close to its samples, so that they do not contradict it. It may come an hour late."""
        run.summary_pct = pct = self.chance.randint(4, 96)
        run.util = self.util(pct - 3, pct + 3)
        run.summary_delay_seconds = self.chance.choice([0, self.chance.randrange(HOUR)])

    def util(self, low, high):
        """Another percentage for each device and bucket."""
        seed = self.chance.random()

        def at(device, time):
            bucket = (time - self.start) // BUCKET_SECONDS
            key = f"{seed} {device.node.name} {device.position} {bucket}"
            return random.Random(key).randint(low, high)

        return at

    def intervals(self, devices):
        """One after another, some back to back. The first may start before the site's samples."""
        returns = sorted(back for device in devices for _, back in device.node.gaps)
        end = self.start - self.chance.choice([0, 20 * MINUTE])
        while True:
            start = end + self.chance.choice([0, self.seconds(0, 40 * MINUTE)])
            if start % BUCKET_SECONDS > _LATEST_START_SECONDS:
                start += -start % BUCKET_SECONDS
            for back in returns:
                start = back if back - BUCKET_SECONDS <= start < back else start
            if start > self.now - 15 * MINUTE:
                return
            end = start + self.seconds(30 * MINUTE, 130 * MINUTE)
            yield start, end

    def seconds(self, low, high):
        return self.chance.randrange(low, high, self.step_seconds if self.on_the_beat else 1)
