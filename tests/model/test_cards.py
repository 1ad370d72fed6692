import pytest

from gputally.model.cards import CARDS, find_hardware, layouts_of
from gputally.model.catalogue import MODELS


@pytest.mark.parametrize(
    ("name", "mem_gib", "expected"),
    [
        ("NVIDIA A100-SXM4-80GB", None, "A100 SXM 80GB"),
        ("nvidia_h100_80gb_hbm3", None, "H100 SXM"),
        ("NVIDIA-H100-NVL-MIG-1g.12gb", None, "H100 NVL 1g.12gb"),
        ("a100", None, "A100 PCIe 40GB"),
        ("a100", 79.2, "A100 PCIe 80GB"),
        ("a100_80", None, "A100 PCIe 80GB"),
        ("a100_3g.40gb", None, "A100 PCIe 80GB 3g.40gb"),
        ("a100_1g.10gb", None, "A100 PCIe 80GB 1g.10gb"),
        ("nvidia_a100-pcie-40gb_1g.10gb", None, "A100 PCIe 40GB 1g.10gb"),
        ("Tesla-T4-SHARED", 15, "T4"),
        ("NVIDIA A10", None, "A10"),
        ("GRID A100-10C", 10, None),
        ("t4_1g.5gb", None, None),
        ("RTX 6000 Ada", None, None),
    ],
)
def test_names(name, mem_gib, expected):
    found = find_hardware(name, mem_gib)
    assert (found and found.name) == expected


def test_layouts_are_those_of_the_mig_guide():
    def spelled(name):
        layouts = layouts_of(find_hardware(name).card)
        return {" ".join(each.name for each in layout) for layout in layouts}

    assert spelled("a30") == {"2g.12gb 2g.12gb", "2g.12gb 1g.6gb 1g.6gb", " ".join(["1g.6gb"] * 4)}
    a100 = spelled("a100")
    assert {"4g.20gb 3g.20gb", "3g.20gb 2g.10gb 1g.5gb 1g.5gb", " ".join(["1g.5gb"] * 7)} <= a100
    # Two 3g instances fill the memory slots, though a compute slice is left.
    assert "3g.20gb 3g.20gb" in a100
    assert "3g.20gb 3g.20gb 1g.5gb" not in a100
    assert not any(each.count("4g") > 1 for each in a100)


def test_it_agrees_with_the_catalogue():
    assert set(MODELS) <= {card.family for card in CARDS}
    for card in CARDS:
        if model := MODELS.get(card.family):
            assert card.mem_gb in model.mem_gb
            assert not card.profiles or card.profiles[-1].slices == model.mig_slices
