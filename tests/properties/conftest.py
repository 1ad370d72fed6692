import pytest


@pytest.fixture
def tables(ask):
    """A report's rows and totals by table, from a run that had no problem."""

    def of(*arguments, **inputs):
        done = ask(*arguments, **inputs)
        assert done.status == 0, done.stderr
        return done.json["tables"]

    return of
