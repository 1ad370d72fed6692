"""Label selectors, as `kubectl -l` takes them: `team=ml,tier!=prod,env in (a,b),!canary`."""

import re

import polars as pl

_NAME = r"[A-Za-z0-9][A-Za-z0-9_./-]*"
_TERM = re.compile(
    rf"\s*(?:!\s*(?P<absent>{_NAME})|(?P<key>{_NAME})"
    rf"(?:\s*(?P<sign>==|!=|=)\s*(?P<value>{_NAME})?"
    r"|\s+(?P<set>in|notin)\s*\((?P<values>[A-Za-z0-9_.,\s-]*)\))?)\s*(?:,|$)"
)


def matching(selector: str) -> pl.Expr:
    """Over the frame's `labels`. Raises ValueError if the selector cannot be read."""
    terms: list[pl.Expr] = []
    place = 0
    while place < len(selector) or not terms:
        if not (term := _TERM.match(selector, place)):
            raise ValueError(
                f"the selector {selector[:80]!r} cannot be read. Write it like team=ml,tier!=prod"
            )
        terms.append(_holds(term))
        place = term.end()
    return pl.all_horizontal(terms)


def _holds(term: re.Match[str]) -> pl.Expr:
    key = term["absent"] or term["key"]
    if term["sign"] or term["set"]:
        values = (term["value"] or term["values"] or "").split(",")
        wanted = [f",{key}={value.strip()}," for value in values]
    else:
        wanted = [f",{key}="]
    found = pl.col("labels").str.contains_any(wanted)
    return ~found if term["absent"] or term["sign"] == "!=" or term["set"] == "notin" else found
