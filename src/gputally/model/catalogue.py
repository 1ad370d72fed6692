"""GPU models and MIG geometry, found from any of the names that systems give them.

Memory is nominal; a size reported by the card itself is always preferred.
"""

import re
from functools import cache

from msgspec import Struct


class GpuModel(Struct, frozen=True):
    family: str  # The one word that every system's name for it contains.
    mem_gb: tuple[int, ...]  # The sizes that it is sold in.
    mig_slices: int | None = None  # Compute slices of a whole card; None without MIG.
    tdp_watts: int | None = None  # Of the hungriest card in the family.


class MigProfile(Struct, frozen=True):
    name: str  # 3g.40gb
    slices: int  # Compute slices that it may use.
    mem_gb: int


MODELS = {
    model.family: model
    for model in (
        GpuModel("t4", (16,), tdp_watts=70),
        GpuModel("v100", (16, 32), tdp_watts=300),
        GpuModel("a10", (24,), tdp_watts=150),
        GpuModel("a10g", (24,), tdp_watts=300),
        GpuModel("a30", (24,), 4, tdp_watts=165),
        GpuModel("a40", (48,), tdp_watts=300),
        GpuModel("a100", (40, 80), 7, tdp_watts=400),
        GpuModel("l4", (24,), tdp_watts=72),
        GpuModel("l40s", (48,), tdp_watts=350),
        GpuModel("h100", (80, 94), 7, tdp_watts=700),
        GpuModel("h200", (141,), 7, tdp_watts=700),
        GpuModel("gh200", (96,), 7, tdp_watts=900),
        GpuModel("b200", (180,), 7, tdp_watts=1000),
        GpuModel("gb200", (186,), 7, tdp_watts=1200),
        GpuModel("b300", (288,), 7, tdp_watts=1400),
        GpuModel("gb300", (288,), 7, tdp_watts=1400),
        GpuModel("rtxpro6000", (96,), 4, tdp_watts=600),
        GpuModel("mi250x", (128,), tdp_watts=560),
        GpuModel("mi300x", (192,), tdp_watts=750),
    )
}

# 1c.3g.71gb is one compute slice of a three-slice instance.
_PROFILE = re.compile(r"(?<![a-z0-9])(?:(\d)c\.)?(\d)g\.(\d+)gb")
# Profiles of the A30 that no seven-slice card has.
_QUARTER_PROFILES = {"1g.6gb", "2g.12gb"}


@cache
def name_words(name: str) -> tuple[str, ...]:
    """Whole words, because A10, A10G and A100 contain one another."""
    lowered = re.sub(r"rtx[ _-]pro[ _-]6000", "rtxpro6000", name.lower())
    return tuple(re.findall(r"[a-z0-9]+", lowered))


def names_match(wanted: str, name: str | None) -> bool:
    """Whether `a100` or `A100 80GB` means `name`. A MIG profile is matched only by naming one."""
    if name is None or (mig_profile(name) and not mig_profile(wanted) and wanted.lower() != "mig"):
        return False
    if wanted.lower() == "mig":
        return mig_profile(name) is not None
    return set(name_words(wanted)) <= set(name_words(name))


def find_model(name: str | None) -> GpuModel | None:
    return next((MODELS[word] for word in name_words(name or "") if word in MODELS), None)


@cache
def mig_profile(name: str | None) -> MigProfile | None:
    match = _PROFILE.search((name or "").lower())
    return MigProfile(match[0], int(match[1] or match[2]), int(match[3])) if match else None


def mig_share(profile_name: str | None, card_name: str | None = None) -> float | None:
    """The part of a card that an instance is, by compute slices; None if it names no profile."""
    profile = mig_profile(profile_name)
    if profile is None:
        return None
    model = find_model(card_name) or find_model(profile_name)
    if model and model.mig_slices:
        return profile.slices / model.mig_slices
    return profile.slices / (4 if profile.name in _QUARTER_PROFILES else 7)
