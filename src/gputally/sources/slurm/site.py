"""A Slurm site's files: those of deploy/, filled in with what the cluster says of itself."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from gputally.model.fleet import Snapshot
from gputally.model.hostlist import fold_hosts
from gputally.model.runs import Sharing
from gputally.model.site import Site, SiteFile, SitePlan, Step
from gputally.sources.slurm.live import is_user
from gputally.sources.slurm.show import config_value

_HOME = "/etc/gputally"
_HOOK = f"{_HOME}/job-mapping"
_USUAL_FOLDER = "/opt/gputally/bin"
_USUAL_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_HIDDEN_FROM_UNITS = ("/home/", "/root/", "/tmp/", "/var/tmp/")
_UNITS = {
    "collect.service": "keeps history",
    "serve.service": "serves the pages",
    "alerts.service": "mails; off",
    "alerts.timer": "mails; off",
    "enforce.service": "stops jobs; off",
    "enforce.timer": "stops jobs; off",
}


class SlurmSite:
    def __init__(
        self, site: Site, snapshots: Sequence[Snapshot], slurm_config: str, folder: str | None
    ) -> None:
        """`slurm_config` is from `scontrol show config`, and `folder` has Slurm's commands."""
        self._site = site
        self._snapshots = snapshots
        self._slurm_config = slurm_config
        self._folder = None if folder in _USUAL_PATH else folder
        self._conf_file = (named := os.environ.get("SLURM_CONF")) and str(Path(named).absolute())
        self._has_systemd = bool(shutil.which("systemctl"))

    def plan(self, clusters: Sequence[str]) -> SitePlan:
        config = SiteFile(
            f"{_HOME}/config.yaml", "settings", self._config(clusters), is_config=True
        )
        files = [config, *self._services(), *self._hooks(), *self._monitoring()]
        return SitePlan(files, [*self._node_steps(), *self._service_steps()])

    def _value(self, key: str) -> str:
        value = config_value(self._slurm_config, key) or ""
        return "" if value == "(null)" else value

    def _config(self, clusters: Sequence[str]) -> str:
        url = self._site.prometheus
        named = f"prometheus: {json.dumps(url)}"
        text = self._site.template("slurm/config.yaml")
        text = re.sub("(?m)^prometheus: .*", lambda line: named if url else f"# {line[0]}", text)
        text += f"cluster: {json.dumps(clusters)}\n" if clusters else ""
        text += f"slurm-path: {json.dumps(self._folder)}\n" if self._folder else ""
        return self._site.config(self._snapshots, text)

    def _services(self) -> Iterator[SiteFile]:
        variable = self._conf_file and f"SLURM_CONF={self._conf_file}"
        if not self._has_systemd:
            text = self._site.template("slurm/crontab")
            text = text.replace(_USUAL_FOLDER, str(self._site.program.parent))
            text = text.replace("\nPATH=", f"\n{variable}\nPATH=") if variable else text
            yield SiteFile("/etc/cron.d/gputally", "history and pages", text)
            return
        for name, purpose in _UNITS.items():
            text = self._site.template(f"systemd/gputally-{name}")
            text = text.replace(f"{_USUAL_FOLDER}/gputally", _in_unit(str(self._site.program)))
            if variable:
                line = f"Environment={_in_unit(variable)}"
                text = text.replace("EnvironmentFile=", f"{line}\nEnvironmentFile=")
            yield SiteFile(f"/etc/systemd/system/gputally-{name}", purpose, text)

    def _hooks(self) -> Iterator[SiteFile]:
        template = self._site.template
        yield SiteFile(_HOOK, "Prolog and Epilog", template("slurm/job-mapping"), executable=True)
        summary = template("slurm/store-summary")
        yield SiteFile(f"{_HOME}/store-summary", "optional hook", summary, executable=True)
        text = template("slurm/hooks.conf") + "\n# Found by `gputally setup`.\n"
        text += f"GPUTALLY={shlex.quote(str(self._site.program))}\n"
        if self._folder:
            text += f"PATH={shlex.quote(':'.join([self._folder, *_USUAL_PATH]))}\n"
        if self._conf_file:
            text += f"export SLURM_CONF={shlex.quote(self._conf_file)}\n"
        yield SiteFile(f"{_HOME}/hooks.conf", "the hooks' settings", text)
        user = self._value("SlurmUser").partition("(")[0] or "slurm"
        text = template("slurm/tmpfiles.conf").replace("slurm slurm", f"{user} -")
        yield SiteFile("/etc/tmpfiles.d/gputally.conf", "the hooks' folders", text)

    def _monitoring(self) -> Iterator[SiteFile]:
        template = self._site.template
        counters = template("prometheus/dcgm-counters.csv")
        yield SiteFile(f"{_HOME}/dcgm-counters.csv", "for dcgm-exporter", counters)
        own = "".join(map(_targets, self._snapshots))
        example = r' +- targets: \["gpu01.*\n.*\n'
        text = re.sub(example, lambda _: own, template("prometheus/prometheus.yml"))
        yield SiteFile(f"{_HOME}/prometheus.yml", "for Prometheus", text)
        yield SiteFile(f"{_HOME}/rules.yaml", "for Prometheus", template("prometheus/rules.yaml"))

    def _node_steps(self) -> Iterator[Step]:
        yield Step(
            "Copy job-mapping, hooks.conf, dcgm-counters.csv and tmpfiles.d/gputally.conf to every "
            "node, and run `systemd-tmpfiles --create`. Slurm drains a node that lacks its Prolog.",
            unless="labels",
        )
        nodes = (node for each in self._snapshots for node in each.nodes)
        divided = [n.name for n in nodes if any(s.sharing is Sharing.MIG for s in n.stocks)]
        if divided:
            text = f"For the MIG instances of {fold_hosts(divided)}, set GPU_NAMES in hooks.conf."
            yield Step(text, unless="labels")
        yield Step(
            f"Start dcgm-exporter with `-f {_HOME}/dcgm-counters.csv` and "
            "`--hpc-job-mapping-dir /run/dcgm-job-mapping`.",
            unless="labels",
        )
        yield from (Step(text, unless="labels") for text in self._slurm_conf_changes())
        yield Step(
            f"Merge {_HOME}/prometheus.yml into your Prometheus' config, put rules.yaml beside "
            "that, and reload it.",
            unless="scraping",
        )
        if not self._site.prometheus:
            yield Step("Set `prometheus` in config.yaml, or GPUTALLY_PROMETHEUS in secrets.env.")

    def _slurm_conf_changes(self) -> Iterator[str]:
        lines = []
        for key in ("Prolog", "Epilog"):
            # From 23.11 on there may be several, which Slurm shows as Prolog[0], Prolog[1], ...
            scripts = re.findall(rf"(?m)^{key}(?:\[\d+\])? *= *(/.*)", self._slurm_config)
            if not scripts:
                lines.append(f"{key}={_HOOK}")
            elif _HOOK not in scripts:
                yield f"Call {_HOOK} from your {key}, {scripts[0]}."
        if "Alloc" not in (flags := self._value("PrologFlags")):
            lines.append(f"PrologFlags={','.join(filter(None, [flags, 'Alloc']))}")
        if lines:
            settings = ", ".join(f"`{line}`" for line in lines)
            yield f"In every node's slurm.conf, set {settings}. Then run `scontrol reconfigure`."

    def _service_steps(self) -> Iterator[Step]:
        # A virtual environment only links to its Python, which may be root's own pyenv or conda.
        python = os.path.realpath(sys.executable)
        needed = (str(self._site.program), python, self._folder or "", self._conf_file or "")
        hidden = [path for path in needed if path.startswith(_HIDDEN_FROM_UNITS)]
        if hidden and self._has_systemd:
            yield Step(
                f"The services will not start, as they cannot see {' or '.join(hidden)}. Use one "
                "under /opt or /usr, and mend any file above that names it."
            )
        if not is_user("gputally"):
            yield Step("Add its user: `useradd --system -m -d /var/lib/gputally gputally`")
        if "jobs" in self._value("PrivateData"):
            yield Step(
                "Before it first collects, let it see everybody's jobs: "
                "`sacctmgr -i add user gputally account=root adminlevel=operator`"
            )
        # Tokens come first: a server that has none prints a sign-in link into its log.
        create = (
            "runuser -u gputally -- env GPUTALLY_SERVE_TOKENS_FILE=/var/lib/gputally/tokens.json "
            f"{shlex.quote(str(self._site.program))} token create"
        )
        yield Step(f"Make a token for http://localhost:8765: `{create} admin --admin`")
        yield Step(
            "Make one for Prometheus, and save it as gputally.token beside that server's config: "
            f"`{create} prometheus --admin`"
        )
        if self._has_systemd:
            yield Step("Start it: `systemctl enable --now gputally-collect gputally-serve`")


def _targets(snapshot: Snapshot) -> str:
    hosts = (node.address or node.name for node in snapshot.nodes if node.stocks)
    targets = [f"[{host}]:9400" if ":" in host else f"{host}:9400" for host in dict.fromkeys(hosts)]
    labels = {"cluster": snapshot.cluster} if snapshot.cluster else {}
    return f"      - targets: {json.dumps(targets)}\n        labels: {json.dumps(labels)}\n"


def _in_unit(word: str) -> str:
    return shlex.quote(word).replace("%", "%%")
