"""Marks the tests by the servers that they start. A test's fixtures tell which it is."""

import inspect

import pytest

# What starts a server that has to be installed. Those that run in the test's process are not here.
LAUNCHERS = {
    *("Prometheus", "VictoriaMetrics", "Alertmanager", "Postgres", "DirectoryLab"),
    *("running_slurm", "running_lab", "sync_playwright", "LlamaServer"),
}
BUILDS = {"installed", "demo"}  # Fixtures that install the package, or fill the demo's store.


def pytest_configure(config):
    config.addinivalue_line("markers", "server: starts a lab server, such as Slurm or Prometheus")
    config.addinivalue_line("markers", "slurm: starts a Slurm lab")
    config.addinivalue_line("markers", "every_slurm: `make test` runs it on Slurm 24.11 too")
    config.addinivalue_line("markers", "build: installs the package, or fills the demo's store")


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(session, items):
    for item in items:
        fixtures = _fixtures_of(item, session._fixturemanager)
        functions = [item.function, *fixtures.values()]
        names = {name for each in functions for name in _names(inspect.unwrap(each).__code__)}
        if "running_slurm" in names:
            item.add_marker("slurm")
        if LAUNCHERS & names:
            item.add_marker("server")
        elif BUILDS & fixtures.keys():
            item.add_marker("build")


def _fixtures_of(item, manager):
    """Each one's function, by name. A parameter may name one for `request.getfixturevalue`."""
    wanted, found = list(item.fixturenames), {}
    if "request" in wanted and hasattr(item, "callspec"):
        values = [each for each in item.callspec.params.values() if isinstance(each, str)]
        wanted += ["postgres" if each == "postgresql" else each for each in values]
    for name in wanted:
        if name not in found and (definitions := manager.getfixturedefs(name, item)):
            found[name] = definitions[-1].func
            wanted += definitions[-1].argnames
    return found


def _names(code):
    """Those that it, or a function inside it, uses."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
