"""A condition's outcome, as a sentence without settings' names or operators."""

from gputally.rules.conditions import Condition

# What is said where the test holds, and where it does not.
_COMPARISONS = {
    "<=": ("at most", "above"),
    "<": ("below", "not below"),
    ">=": ("at least", "below"),
    ">": ("above", "not above"),
}
_LEAVING_OUT = ("not in", "is not", "do not match")


def sentence(condition: Condition, value: object, holds: bool, *, of_owner: bool = False) -> str:
    """An owner's sum is not given, since not every reader of a run may see it."""
    noun, unit = condition.noun, condition.suffix
    whose = "its owner's" if of_owner else "its"
    subject = f"{whose} {noun or condition.name.replace('_', ' ')}"
    test, wanted = condition.test, _text(condition.threshold)
    own = "" if of_owner or value is None else _text(value) + unit
    if test in _COMPARISONS and isinstance(condition.threshold, int | float):
        if own and not condition.threshold:
            return f"{subject} is {own}"
        relation = _COMPARISONS[test][not holds]
        return f"{subject}{f', {own},' if own else ''} is {relation} the rule's {wanted}{unit}"
    if test == "has":
        return f"it {'has' if holds else 'lacks'} {wanted}"
    said = f"{subject} is {own}" if own else subject
    if holds:
        return said if own else f"{subject} is as the rule asks"
    if test in _LEAVING_OUT:
        left_out = (
            "that" if test == "not in" else f"what is {wanted}" if test == "is not" else wanted
        )
        return f"{said}, and the rule leaves out {left_out}"
    return f"{said}, and the rule looks only at {wanted if test != 'is' else f'what is {wanted}'}"


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value))
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)
