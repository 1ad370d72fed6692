"""A request in sbatch's own options, as pasted from a command line or a script's head."""

import getopt
import re
import shlex

from gputally.model.fleet import FitRequest, PastedRequest
from gputally.sources.slurm.values import gib, hosts, words

_BEGINS = re.compile(r"\s*(?:-|#|(?:sbatch|srun|salloc)\b)")
_BARE_GRES = re.compile(r"\s*(?:gres=)?(?=gpu:)")
_DIRECTIVE = re.compile(r"(?<!#)#SBATCH|^\s*(?:sbatch|srun|salloc)\b")
_GPUS = re.compile(r"(?:(?!\d+$)([\w.+-]+)(?::|$))?(\d*)")  # 2, a100:2 or a100.
_TIME = re.compile(r"(?:(\d{1,5})-)?(\d{1,7}(?::\d{1,5}){0,2})")
_LETTERS = {
    **{"p": "partition", "w": "nodelist", "G": "gpus", "c": "cpus-per-task", "n": "ntasks"},
    **{"N": "nodes", "t": "time", "A": "account", "q": "qos", "J": "job-name", "o": "output"},
    **{"e": "error", "a": "array", "D": "chdir", "C": "constraint", "d": "dependency"},
}
_READ = (
    *("partition", "nodelist", "nodes", "ntasks", "ntasks-per-node", "time", "gres", "gpus"),
    *("gpus-per-node", "gpus-per-task", "cpus-per-task", "cpus-per-gpu"),
    *("mem", "mem-per-cpu", "mem-per-gpu"),
)
# These bear on the start, but a server must not tell of other people's accounts and limits.
_UNHEEDED = ("account", "qos", "reservation", "dependency")
_HARMLESS = (
    *("job-name", "output", "error", "array", "chdir", "comment", "export", "signal", "wrap"),
    *("mail-type", "mail-user", "open-mode"),
)
_HARMLESS_FLAGS = ("pty", "parsable", "requeue", "no-requeue")


def read_options(text: str) -> PastedRequest | None:
    """None for text of another form. An option that might change the answer is never skipped."""
    if bare := _BARE_GRES.match(text):
        text = f"--gres={text[bare.end() :]}"
    if not _BEGINS.match(text):
        return None
    given = _options(text)
    if given.get("nodes", "1") not in ("1", "1-1"):
        raise ValueError("only one node can be asked about; give one node's part of the job")
    tasks = _count(given, "ntasks") or _count(given, "ntasks-per-node")
    model, gpus = _gpus(given, tasks or 1)
    cpus = tasks
    if each := _count(given, "cpus-per-task"):
        cpus = each * (tasks or 1)
    elif each := _count(given, "cpus-per-gpu"):
        cpus = each * gpus
    times = {"mem": 1, "mem-per-cpu": cpus or 1, "mem-per-gpu": gpus}
    mem_gib = next((_gib(given[name]) * times[name] for name in times if name in given), None)
    seconds = _seconds(given["time"]) if "time" in given else None
    return PastedRequest(
        request=FitRequest(gpus=gpus, cpus=cpus, mem_gib=mem_gib, seconds=seconds),
        pools=words(given.get("partition", "")),
        nodes=hosts(given.get("nodelist", "")),
        models=(model,) if model else (),
        unheeded=tuple(name for name in _UNHEEDED if name in given),
    )


def _options(text: str) -> dict[str, str]:
    """By their long names. The last one wins, and what follows the script's name is its own."""
    valued = (*_READ, *_UNHEEDED, *_HARMLESS)
    letters = "".join(f"{letter}:" for letter, name in _LETTERS.items() if name in valued)
    names = [*(f"{name}=" for name in valued), *_HARMLESS_FLAGS]
    given: dict[str, str] = {}
    for line in _DIRECTIVE.split(text.replace("\\\n", " ")):
        try:
            pairs, rest = getopt.getopt(shlex.split(line, comments=True), letters, names)
        except getopt.GetoptError as error:
            name = _LETTERS.get(error.opt, error.opt)
            if name in valued:
                raise ValueError(f"the option {name!r} lacks its value") from None
            raise ValueError(
                f"the option {name!r} cannot be taken into account; leave it out, and name the "
                "model or the partition that it stands for"
            ) from None
        except ValueError:
            raise ValueError("a quotation mark is not closed, or a backslash ends it") from None
        if rest and "=" in rest[0]:
            raise ValueError(f"{rest[0]!r} is no option of sbatch; do not mix the two forms")
        given |= {_LETTERS.get(flag[1:], flag[2:]): value for flag, value in pairs}
    return given


def _count(given: dict[str, str], name: str) -> int | None:
    if name in given and not re.fullmatch(r"[1-9]\d{0,7}", given[name]):
        raise ValueError(f"{name} must be a whole number from 1 up, not {given[name]!r}")
    return int(given[name]) if name in given else None


def _gpus(given: dict[str, str], tasks: int) -> tuple[str | None, int]:
    name = next((n for n in ("gres", "gpus", "gpus-per-node", "gpus-per-task") if n in given), None)
    if not name:
        raise ValueError("it asks for no GPU; add an option like --gres=gpu:2")
    resource, _, wanted = given[name].partition(":") if name == "gres" else ("gpu", "", given[name])
    match = _GPUS.fullmatch(wanted)
    if resource != "gpu" or not match:
        raise ValueError(f"{given[name]!r} is not one kind of GPU; write it like --gres=gpu:a100:2")
    count = _count({name: match[2] or "1"}, name) or 1
    return match[1], count * (tasks if name == "gpus-per-task" else 1)


def _gib(text: str) -> float:
    """sbatch takes `64G`, `64gb`, or a bare number of MiB. To it, 0 is all of a node's memory."""
    size = re.fullmatch(r"(\d{1,12})(?:([KMGT])B?)?", text.upper())
    if not (amount := size and gib(size[1] + (size[2] or ""))):
        raise ValueError(f"{text!r} is not a size above 0; write one like 64G or 512M")
    return amount


def _seconds(text: str) -> float | None:
    """`30` and `30:00` are minutes, but after `DAYS-` the first number is hours. 0 is no limit."""
    if text.lower() in ("unlimited", "infinite"):
        return None
    if not (match := _TIME.fullmatch(text)):
        raise ValueError(f"{text!r} is not a time limit; write one like 4:00:00 or 2-12")
    parts = [int(each) for each in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    clock = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return 86400 * int(match[1] or 0) + clock or None
