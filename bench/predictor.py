"""Fits the slowdown predictor, and scores it on networks that the fit has not seen.

    python -m bench.predictor FOLDER

FOLDER holds miso-mig/slices.csv and zeus-gpu-models/summary_power_*.csv;
docs/reference/predictor.md says where they come from. The second are as published. The first has a
row for each network, batch size and slice: `model`, `slice` (1g to 7g), `slowdown` (mean step time
without the first step, over that on 7g), and the whole card's `gpu_util_pct`, `mem_util_pct` and
`power_w`. The constants printed last belong in reports/rightsize/predictor.py.
"""

import csv
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from pathlib import Path

from msgspec.structs import asdict, replace

from bench.timing import verdict
from gputally.model.cards import Hardware, find_hardware
from gputally.model.student import t_quantile
from gputally.reports.rightsize.predictor import FITTED, Activity, Constants, predict, shortfall_of

ZEUS_CARDS = {"v100": "V100 PCIe 32GB", "a40": "A40", "rtx6000": "Quadro RTX 6000", "p100": "P100"}


@dataclass(frozen=True)
class Pair:
    network: str
    activity: Activity
    now: Hardware
    target: Hardware
    slowdown: float


@dataclass(frozen=True)
class Form:
    """One set of inputs, the constants that it has, and where their search starts."""

    title: str
    starts: dict[str, float]
    spread: str
    hidden: tuple[str, ...] = ()


POWER = Form(
    "utilisation, power, memory activity", {"idle_power": 0.2, "power_gain": 1}, "power_spread"
)
MEMORY = Form(
    "utilisation, memory activity",
    {"util_weight": 0.5, "memory_weight": 0.5},
    "memory_spread",
    ("power_watts",),
)
UTIL = Form(
    "utilisation alone",
    {"util_gain": 1, "util_exponent": 1},
    "util_spread",
    ("power_watts", "mem_util_pct"),
)
MODELS = Form("between models, from power", {"tflops_exponent": 0.5}, "model_spread")


def read_miso(file: Path, form: Form) -> list[Pair]:
    whole = find_hardware("A100 PCIe 40GB")
    by_slices = {f"{each.slices}g": each for each in reversed(whole.card.profiles)}
    return [
        Pair(
            row["model"],
            replace(
                Activity(*(float(row[key]) for key in ("gpu_util_pct", "power_w", "mem_util_pct"))),
                **dict.fromkeys(form.hidden),
            ),
            whole,
            Hardware(whole.card, by_slices[row["slice"]]),
            float(row["slowdown"]),
        )
        for row in csv.DictReader(file.read_text().splitlines())
        if row["slice"] != "7g"
    ]


def read_zeus(folder: Path) -> list[Pair]:
    """Every ordered pair of cards at their top power limits. Utilisation was not recorded."""
    runs = {}
    for key, name in ZEUS_CARDS.items():
        rows = list(csv.DictReader((folder / f"summary_power_{key}.csv").read_text().splitlines()))
        top = max(float(row["power_limit"]) for row in rows)
        runs[find_hardware(name)] = {
            (row["network"], row["dataset"], row["batch_size"], row["optimizer"]): row
            for row in rows
            if float(row["power_limit"]) == top
        }
    return [
        Pair(
            job[0],
            Activity(100, float(runs[now][job]["average_power"])),
            now,
            target,
            float(runs[target][job]["time_per_epoch"]) / float(runs[now][job]["time_per_epoch"]),
        )
        for job in sorted(set.intersection(*map(set, runs.values())))
        for now, target in permutations(runs, 2)
    ]


def log_error(pair: Pair, constants: Constants) -> float:
    likely = predict(pair.activity, pair.now, pair.target, constants).likely
    return abs(math.log(likely / pair.slowdown))


def fit(pairs: Sequence[Pair], form: Form, base: Constants) -> Constants:
    """Least absolute log error, by pattern search."""
    best, step = replace(base, **form.starts), 0.16
    while step > 0.004:
        nearby = [
            replace(
                best,
                **{
                    name: getattr(best, name) + step * move
                    for name, move in zip(form.starts, moves, strict=True)
                },
            )
            for moves in product((0, -1, 1), repeat=len(form.starts))
        ]
        found = min(nearby, key=lambda each: sum(log_error(pair, each) for pair in pairs))
        best, step = found, step / 2 if found == best else step
    return replace(best, **{name: round(getattr(best, name), 3) for name in form.starts})


def held_out(
    pairs: Sequence[Pair], fitting: Callable[[Sequence[Pair]], Constants]
) -> list[tuple[Pair, Constants]]:
    """Each pair, with constants that were fitted without any run of its network."""
    fits = {
        network: fitting([pair for pair in pairs if pair.network != network])
        for network in {pair.network for pair in pairs}
    }
    return [(pair, fits[pair.network]) for pair in pairs]


def fit_with_interval(pairs: Sequence[Pair], form: Form, base: Constants) -> Constants:
    """The interval's width comes from errors on unseen networks, not from the fit's own."""

    def scale(pair: Pair) -> float:
        return 1 if form is MODELS else math.log(shortfall_of(pair.now, pair.target, 0))

    unseen = held_out(pairs, lambda rest: fit(rest, form, base))
    errors = [log_error(pair, constants) / scale(pair) for pair, constants in unseen]
    # Runs of one network err alike, so there are only as many independent cases as networks.
    width = t_quantile(0.9, len({pair.network for pair in pairs}) - 1)
    spread = round(width * math.sqrt(statistics.fmean(error**2 for error in errors)), 3)
    return replace(fit(pairs, form, base), **{form.spread: spread})


def mean_error_pct(pairs: Sequence[Pair], guesses: Sequence[float]) -> float:
    errors = (abs(guess / pair.slowdown - 1) for pair, guess in zip(pairs, guesses, strict=True))
    return 100 * statistics.fmean(errors)


def score(pairs: Sequence[Pair], form: Form, base: Constants) -> float:
    unseen = held_out(pairs, lambda rest: fit_with_interval(rest, form, base))
    guesses = [predict(pair.activity, pair.now, pair.target, fitted) for pair, fitted in unseen]
    error = mean_error_pct(pairs, [guess.likely for guess in guesses])
    held = sum(g.low <= pair.slowdown <= g.high for pair, g in zip(pairs, guesses, strict=True))
    print(f"  {form.title:<44} {error:5.1f}% off; the 80% interval held {held} of {len(pairs)}")
    by_network = defaultdict(list)
    for pair, guess in zip(pairs, guesses, strict=True):
        by_network[pair.network].append(abs(guess.likely / pair.slowdown - 1))
    print(
        "     ", ", ".join(f"{k} {statistics.fmean(v):.0%}" for k, v in sorted(by_network.items()))
    )
    return error


def baseline(title: str, pairs: Sequence[Pair], guess: Callable[[Pair], float]) -> None:
    print(f"  {title:<44} {mean_error_pct(pairs, list(map(guess, pairs))):5.1f}% off")


def main(folder: Path) -> bool:
    print("MIG slices of an A100 40GB (MISO), one whole network left out at a time")
    fitted, errors = FITTED, {}
    for form in (POWER, MEMORY, UTIL):
        pairs = read_miso(folder / "miso-mig/slices.csv", form)
        errors[form.title] = score(pairs, form, fitted)
        fitted = fit_with_interval(pairs, form, fitted)
    baseline("its share of the speed", pairs, lambda pair: 1 / pair.target.compute_share)
    baseline(
        "max(1, utilisation * 7 / slices)",
        pairs,
        lambda pair: max(1, pair.activity.util_pct / 100 / pair.target.compute_share),
    )
    print("P100, V100, RTX 6000 and A40 (Zeus), one whole network left out at a time")
    pairs = read_zeus(folder / "zeus-gpu-models")
    score(pairs, MODELS, fitted)
    fitted = fit_with_interval(pairs, MODELS, fitted)
    baseline("no slowdown", pairs, lambda pair: 1)
    baseline("the ratio of peak TFLOPS", pairs, lambda p: p.now.card.tflops / p.target.card.tflops)
    print("Fitted to all of the data")
    for name, value in asdict(fitted).items():
        print(f"    {name}={value},")
    print(f"  {'error with every input (goal 8)':<44} {errors[POWER.title]:8.2f}")
    return all(
        [
            verdict("error with every input, %", errors[POWER.title], at_most=15),
            verdict("error from utilisation alone, %", errors[UTIL.title], at_most=25),
            verdict("constants that are not those in use", fitted != FITTED, at_most=0),
        ]
    )


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1], "miso-mig/slices.csv").exists():
        sys.exit(__doc__)
    sys.exit(not main(Path(sys.argv[1])))
