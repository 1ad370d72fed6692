"""Who is looking, and whose workloads they may see."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from gputally.web.settings import People, ServeSettings

_GROUP = "group:"


class Belonging(Struct, frozen=True, gc=False):
    """Whose a run is."""

    on_kubernetes: bool
    owner: str | None
    group: str | None


class Viewer(Struct, frozen=True, kw_only=True):
    signed_in: bool = True
    user: str | None = None
    admin: bool = False
    accounts: frozenset[str] = frozenset()  # The Slurm accounts that they lead.
    namespaces: frozenset[str] = frozenset()

    def may_see(self, run: Belonging) -> bool:
        if run.on_kubernetes:  # Anybody can write an owner label.
            return run.group in self.namespaces
        return run.group in self.accounts or (self.user is not None and run.owner == self.user)

    @property
    def role(self) -> str:
        return "admin" if self.admin else "group lead" if self.accounts else "user"


PUBLIC = Viewer(signed_in=False)


def viewer_for(
    settings: ServeSettings, user: str | None, groups: Iterable[str] = (), *, admin: bool = False
) -> Viewer:
    if user and settings.user_domain:
        user = user.removesuffix(f"@{settings.user_domain}")
    names = {_GROUP + group for group in groups}
    if user and not user.startswith(_GROUP):
        names.add(user)

    def naming(lists: dict[str, People]) -> set[str]:
        return {key for key, people in lists.items() if not names.isdisjoint(people)}

    namespaces = naming(settings.namespaces)
    if user and settings.own_namespace:
        namespaces.add(settings.own_namespace.replace("{user}", user))
    return Viewer(
        user=user,
        admin=admin or not names.isdisjoint(settings.admins),
        accounts=frozenset(naming(settings.leads)),
        namespaces=frozenset(namespaces),
    )


def groups_that_count(settings: ServeSettings, groups: Collection[str]) -> list[str]:
    """A provider may report hundreds, and a cookie holds 4 KiB."""
    lists = (settings.admins, *settings.leads.values(), *settings.namespaces.values())
    named = {name for people in lists for name in people}
    return sorted(group for group in groups if _GROUP + group in named)
