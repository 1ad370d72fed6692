"""Calls into NVML that may have no answer."""

from typing import Any

import pynvml


def ask(function: str, *arguments: Any) -> Any:
    """None where the card, the driver, the binding or the caller's rights fall short."""
    call = getattr(pynvml, f"nvml{function}", None)
    try:
        return call(*arguments) if call else None
    except pynvml.NVMLError:
        return None
