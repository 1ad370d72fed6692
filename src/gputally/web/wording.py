"""A report's sentences, which are written for a terminal, in the terms of the page they are on."""

import re
from collections.abc import Collection, Mapping

from markupsafe import Markup, escape

from gputally.config.settings import Settings
from gputally.model.report import Report
from gputally.render.text import printable_lines
from gputally.reports.request import Parameter
from gputally.sources.schedulers import SYSTEMS, leading
from gputally.web.links import Links
from gputally.web.sitemap import Page

_LABELS = {
    "id": "ID",
    "nodelist": "Nodes",
    "util": "Utilisation",
    "mem-gib": "Peak memory",
    "mem-util": "Memory activity",
    "scheduled-by": "Scheduler",
    "fit": "Request",
    "set": "Settings",
    "since": "From",
    "until": "To",
}
_PICKERS = {"--since": "the time picker", "--cluster": "the cluster menu", "--until": "“To”"}
_SETTINGS = {name.replace("_", "-") for name in Settings.__struct_fields__}
_COMMAND_LINE_ONLY = {"config", "from", "send", "preview", "enforce", "watch", "close", "o"}
_TOKEN = re.compile(
    r"(`[^`]+`"
    r"|\b(?:kubectl|scontrol|scancel|sbatch) -[^`\n]*"  # A scheduler's command stays as it is.
    r"|--since and --until|--table [a-z_]+|(?<![\w-])--[a-z][\w-]*(?![\w=-])|^-[a-z](?= ))"
)
_CLAUSE_END = re.compile(r"(?<=[.;]) ")
_EITHER_POOL = re.compile(r"\b(?:partition(s?) or node groups?|node group(s?) or partitions?)")
_EITHER_GROUP = re.compile(
    r"\b(?:account(s?) or namespaces?|namespace(s?) or (?:Slurm )?accounts?)"
)
_ASIDE = re.compile(r" \(in (\w+), [^)]*\)")
_CODE, _LINK = Markup("<code>{}</code>"), Markup('<a href="{}">{}</a>')


class Wording:
    def __init__(
        self,
        links: Links,
        *,
        systems: Collection[str],
        pages: Mapping[str, Page],
        fields: Collection[Parameter],
        options: Collection[str],
        report: Report | None,
    ) -> None:
        """`systems` are the schedulers in view, and `pages` those that the viewer may open.

        `fields` are in the page's form, and `options` are the names of every report's options.
        """
        self._links, self._systems = links, systems
        self._pages = {each.report: each for each in pages.values() if each.report == each.path}
        self._fields = {name: each.name for each in fields for name in each.names}
        self._ours = {*options, *_SETTINGS, *_COMMAND_LINE_ONLY}
        self._titles = (
            {each.name: each.title for each in report.tables if each.rows} if report else {}
        )
        nouns = {SYSTEMS[name].TRAITS.pool_noun for name in systems}
        self.pool_noun = nouns.pop() if len(nouns) == 1 else "Pool"
        self._qos_noun = leading(set(systems)).TRAITS.qos_noun

    def label(self, option: str) -> str:
        if option in ("partition", "pool"):
            return self.pool_noun
        if option == "qos":
            return self._qos_noun
        return _LABELS.get(option) or option.replace("-", " ").capitalize()

    def heading(self, text: str) -> str:
        text = self._qos_noun if text == "QOS" else text
        return re.sub(r"^(Partition|Pool)(?=s?$)", self.pool_noun, text)

    def plain(self, text: str) -> str:
        """Without the words of a scheduler that is not in view."""
        pool = self.pool_noun.lower()
        text = _EITHER_POOL.sub(lambda m: pool + (m[1] or m[2] or ""), text)
        text = text.replace(" the partition '", f" the {pool} '")
        text = _EITHER_GROUP.sub(lambda m: "group" + (m[1] or m[2] or ""), text)
        return _ASIDE.sub(lambda m: m[0] if self._is_in_view(m[1].lower()) else "", text)

    def prose(self, text: object) -> Markup:
        """All of it. `Backquotes` become code, an option its control, and a command its page."""
        return self._joined(_CLAUSE_END.split(self.plain(printable_lines(str(text)))))

    def hint(self, text: object) -> Markup:
        """As `prose`, without the clauses that offer what only the command line can do."""
        clauses = _CLAUSE_END.split(self.plain(printable_lines(str(text))))
        kept = []
        for clause in clauses:
            if all(map(self._control, _TOKEN.findall(clause))):
                kept.append(clause)
            elif kept and kept[-1].endswith(";"):
                kept[-1] = kept[-1][:-1] + clause[-1]
        return self._joined(kept)

    def _is_in_view(self, name: str) -> bool:
        return name in self._systems or name not in SYSTEMS or not self._systems

    def _joined(self, clauses: list[str]) -> Markup:
        said = []
        for before, clause in zip([".", *clauses], clauses, strict=False):
            parts = _TOKEN.split(clause)
            # A command that lacks its ID is best replaced by the page that asks for one.
            parts[1::2] = [
                self._control(each.replace(" ID`", "`")) or _as_code(each) for each in parts[1::2]
            ]
            if before.endswith(".") and not parts[0] and parts[1:] and parts[1].startswith("the "):
                parts[1] = "T" + parts[1][1:]
            said.append(Markup().join(parts))
        return Markup(" ").join(said)

    def _control(self, token: str) -> Markup | None:
        """What stands for an option or a command on this page. None if nothing does."""
        first, *rest = token.strip("`").split() or [""]
        if first == "gputally" and rest:
            return self._page(rest[0], rest[1:])
        if not first.startswith("-"):
            return self._page(first, rest) if rest and first in self._pages else _as_code(token)
        name = first.lstrip("-")
        if name == "table":
            if not rest or rest[0] not in self._titles:
                return None
            href = f"{self._links.here(table=rest[0], sort=None, search=None)}#{rest[0]}"
            return "the table " + _LINK.format(href, self._titles[rest[0]])
        if name == "all":
            return _LINK.format(self._links.here(all="true"), "Show all")
        if first in _PICKERS:
            return escape(_PICKERS[first])
        if name in self._fields:
            return escape(f"“{self.label(self._fields[name])}”")
        return None if name in self._ours else _CODE.format(token.strip("`"))

    def _page(self, command: str, words: list[str]) -> Markup | None:
        if not (page := self._pages.get(command)):
            is_bare = not any(each.startswith("-") for each in words)
            return _CODE.format(" ".join(["gputally", command, *words])) if is_bare else None
        flags, values = words[::2], words[1::2]
        is_whole = len(flags) == len(values) and all(each.startswith("--") for each in flags)
        if not is_whole or any(each.isupper() or each.startswith("-") for each in values):
            return None
        options = {flag[2:]: value for flag, value in zip(flags, values, strict=True)}
        return "the page " + _LINK.format(self._links.to(page.path, None, **options), page.title)


def _as_code(token: str) -> Markup:
    """A server's options are set in its config, under the same names."""
    return _CODE.format(token.strip("`") if token.startswith("`") else token.removeprefix("--"))
