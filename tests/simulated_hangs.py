"""Simulated runs that hang, or only look so, with noise and gaps. None of it was recorded.

The levels come from public bug reports (docs/reference/hung-jobs.md), not the detector's limits.
"""

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

from gputally.model.runs import Grant
from tests.collect.world import HOUR, T0, World, job, node
from tests.labs.prometheus import card

MINUTE, HOURS = 60, 5
# The driver's name, its power limit, and the range of what it draws idle with a model loaded.
MODELS = {
    "h100": ("NVIDIA H100 80GB HBM3", 700, (100, 140)),
    "a100": ("NVIDIA A100-SXM4-80GB", 400, (60, 90)),
    "v100": ("Tesla V100-SXM2-32GB", 300, (52, 68)),
    "l40s": ("NVIDIA L40S", 350, (78, 100)),
    "t4": ("Tesla T4", 70, (26, 31)),
}
HANGS = ("all spin", "one stops", "one falls off", "one spins", "in an evaluation", "recovers")
LOOK_ALIKES = (
    *("steady", "light from its start", "double precision", "evaluation", "evaluation on one rank"),
    *(
        "checkpoints",
        "loading",
        "server",
        "frozen exporter",
        "frozen in a checkpoint",
        "falls idle",
    ),
)
# The readings of these are those of a hang.
UNTELLABLE = ("checkpoint over 35 minutes", "spinning server under another name")


class Load(NamedTuple):
    """Shares of the way from idle to the power limit, of the time, and of each pipe."""

    power: float
    swing: float  # Of the power, as a share of it.
    util: tuple[int, int]
    tensor: float = 0
    dram: float = 0
    pcie_bytes: float = 2e6


SPIN, STILL = Load(0.02, 0, (99, 100), dram=0.002), Load(0, 0, (0, 0))
SILENT = None


@dataclass
class Story:
    kind: str
    runs: list
    hang: tuple[float, float] | None = None  # From when until when.
    stopped: set[str] = field(default_factory=set)
    spinning: int = 0  # How many cards do in the hang.
    series: list = field(default_factory=list)
    outages: list[range] = field(default_factory=list)  # Of any of its nodes' exporters.


def world_of(stories, system):
    runs = [run for story in stories for run in story.runs]
    nodes = [node(g.node, round(g.gpus), g.model) for run in runs for g in run.grants]
    series = [each for story in stories for each in story.series]
    world = World(runs, series, nodes, T0 + HOURS * HOUR)
    world.system = system
    return world


def story(seed, kind, system="slurm", **fixed):
    """`fixed` may set `step`, `profiled`, `gaps` and `shape`."""
    chance = random.Random(f"{seed} {kind}")
    model = chance.choice(["h100", "h100", "a100", "a100", "v100", "l40s", "t4"])
    alone = kind.startswith("one ") or "one rank" in kind or "checkpoint" in kind
    shapes = [(1, 1)] * (not alone) + [(1, 2), (1, 4), (1, 4), (1, 8), (2, 2), (2, 4), (4, 2)]
    drawn = {"shape": chance.choice(shapes), "step": chance.choice([15, 30, 30, 60, 60])}
    settings = drawn | {"profiled": chance.random() < 0.5, "gaps": True} | fixed
    nodes, each = settings["shape"]
    names = [f"s{seed}n{number}" for number in range(nodes)]
    cards = [(name, index) for name in names for index in range(each)]
    start = T0 + chance.randrange(30 * MINUTE)
    runs = _runs(chance, seed, kind, system, model, names, each, start)
    told = Story(kind, runs)
    load_of, frozen = _plot(chance, told, cards, start, model)
    for name in names:
        times, outages = _scrapes(chance, start, settings["step"], gaps=settings["gaps"])
        told.outages += outages
        run = next(run for run in runs if name in run.nodes)
        holder = {"hpc_job": run.id}
        if run.is_pod:
            holder = {"namespace": "ml", "pod": run.id.partition("/")[2], "container": "main"}
        decimals = chance.choice([0, 2, 3, 3])
        for place in (place for place in cards if place[0] == name):
            labels = card(*place, MODELS[model][0], **holder)
            loads = [(at, load_of(place, at)) for at in times]
            samples = _samples(chance, loads, model, decimals, frozen, start, kind == "loading")
            told.series += [
                ({"__name__": f"DCGM_FI_{metric}", **labels}, values)
                for metric, values in samples.items()
                if settings["profiled"] or metric in ("DEV_GPU_UTIL", "DEV_POWER_USAGE")
            ]
    return told


def _runs(chance, seed, kind, system, model, names, each, start):
    held = {"model": model, "gpus": each, "cards": each}
    hours = (start - T0) / HOUR, HOURS + 1
    if system == "slurm":
        grants = tuple(Grant(node=name, indexes=tuple(range(each)), **held) for name in names)
        title = chance.choice(["vllm-70b", "serve.sh", "sglang"]) if kind == "server" else "train"
        sizes = {"grants": grants, "nodes": tuple(names), "gpus": each * len(names)}
        return [job(seed + 1, *hours, name=title, **sizes)]
    parent = "Deployment" if kind == "server" else "PyTorchJob"
    whose = {"system": system, "container": "main", "group": "ml", "name": f"w{seed}"}
    whose |= {"kind": parent, "workload": f"ml/{parent}/w{seed}", "gpus": each}
    return [
        job(f"ml/{name}", *hours, name, raw_id=name, grants=(Grant(node=name, **held),), **whose)
        for name in names
    ]


def _plot(chance, told, cards, start, model):
    """What each card does at each time, and from when until when the exporters are frozen."""
    kind, end, uniform = told.kind, T0 + HOURS * HOUR, chance.uniform
    # One run in eight is slow but healthy, like an H100 at 250 W.
    power = uniform(0.22, 0.35) if chance.random() < 1 / 8 else uniform(0.45, 0.97)
    work = Load(power, uniform(0.02, 0.2), (chance.choice([70, 90, 98]), 100), 0.5, 0.35, 3e9)
    light = Load(uniform(0.08, 0.3), uniform(0.15, 0.35), (60, 100), 0.08, 0.15, 4e8)
    at, odd = start + uniform(40, 170) * MINUTE, chance.choice(cards)
    until = at + uniform(35, 100) * MINUTE
    period, pause = uniform(35, 90) * MINUTE, uniform(2, 25) * MINUTE
    has_pauses = kind in ("checkpoints", "frozen in a checkpoint") or chance.random() < 0.3
    pause = pause if kind == "checkpoints" else min(pause, 8 * MINUTE)
    writing = STILL._replace(pcie_bytes=1e9)

    def usual(place, now):
        if now < start + 2 * MINUTE:
            return STILL
        if has_pauses and len(cards) > 1 and (now - start) % period > period - pause:
            return writing if place == cards[0] else SPIN
        return work

    def between(since, to, load_of):
        return lambda place, now: load_of(place) if since <= now < to else usual(place, now)

    def but_one(own, others):
        return lambda place: own if place == odd else others

    if kind in HANGS:
        loads = {"one stops": (STILL, SPIN), "one falls off": (SILENT, SPIN)}
        hung = but_one(*(loads | {"one spins": (SPIN, STILL)}).get(kind, (SPIN, SPIN)))
        told.hang = at, at + uniform(45, 80) * MINUTE if kind == "recovers" else end
        told.stopped = {f"{name}/{index}" for name, index in cards if hung((name, index)) != SPIN}
        told.spinning = len(cards) - len(told.stopped)
        load_of = between(*told.hang, hung)
        if kind != "in an evaluation":
            return load_of, (0, 0)
        began = at - uniform(5, 20) * MINUTE
        return lambda place, now: light if began <= now < at else load_of(place, now), (0, 0)
    if "server" in kind:
        waiting = SPIN if kind != "server" or chance.random() < 0.6 else STILL
        return between(at, end, but_one(STILL if len(cards) > 1 else waiting, waiting)), (0, 0)
    if kind == "frozen in a checkpoint":
        load_of = between(at, at + 12 * MINUTE, lambda place: SPIN)
        return load_of, (at + uniform(1, 11) * MINUTE, end)
    fp64 = Load(power * uniform(0.5, 0.9), 0.01, (100, 100), 0, uniform(0.05, 0.5))
    faint = Load(uniform(0.01, 0.15), uniform(0, 0.03), (97, 100), 0, uniform(0, 0.1))
    plots = {
        "light from its start": between(start, end, lambda place: faint),
        "double precision": between(at, chance.choice([until, end]), lambda place: fp64),
        "evaluation": between(at, until, lambda place: light),
        "evaluation on one rank": between(at, until, but_one(light, SPIN)),
        "loading": between(start, start + uniform(35, 55) * MINUTE, but_one(writing, SPIN)),
        "falls idle": between(at, end, lambda place: STILL),
        "checkpoint over 35 minutes": between(at, until, but_one(STILL, SPIN)),
    }
    return plots.get(kind, usual), (at, end) if kind == "frozen exporter" else (0, 0)


def _scrapes(chance, start, step, *, gaps):
    """One in fifty is missed, and a node's exporter is down for 2 to 20 minutes in 5 hours."""
    times = range(start + chance.randrange(step), T0 + HOURS * HOUR + 1, step)
    down = start + chance.expovariate(1 / (5 * HOUR)) if gaps else math.inf
    outages = []
    while down < times[-1]:
        outages.append(range(round(down), round(down + chance.uniform(2, 20) * MINUTE)))
        down = outages[-1].stop + chance.expovariate(1 / (5 * HOUR))
    return [
        at
        for at in times
        if not any(at in each for each in outages) and not (gaps and chance.random() < 0.02)
    ], outages


def _samples(chance, loads, model, decimals, frozen, start, is_loading):
    _, limit, idle = MODELS[model]
    idle, sensor = chance.uniform(*idle), chance.uniform(0.003, 0.03)
    found, values, warmth = {}, None, 0
    for at, load in loads:
        if load is SILENT:
            continue
        if not (values and frozen[0] <= at < frozen[1]):
            warmth += 0.1 * (load.power - warmth)  # A warm chip leaks more.
            watts = idle * (1 + 0.1 * warmth) + load.power * (limit - idle)
            watts *= 1 + chance.gauss(0, math.hypot(load.swing, sensor))
            values = {
                "DEV_GPU_UTIL": chance.randint(*load.util),
                "DEV_POWER_USAGE": round(min(max(watts, 0.9 * idle), 1.03 * limit), decimals),
                "DEV_FB_USED": round(9000 * (min(1, (at - start) / HOUR) if is_loading else 1)),
                "PROF_PIPE_TENSOR_ACTIVE": round(load.tensor * chance.uniform(0.8, 1.2), 4),
                "PROF_DRAM_ACTIVE": round(load.dram * chance.uniform(0.8, 1.2), 4),
                "PROF_PCIE_TX_BYTES": round(load.pcie_bytes * chance.uniform(0.5, 1.5)),
            }
        for metric, value in values.items():
            found.setdefault(metric, []).append((at, value))
    return found
