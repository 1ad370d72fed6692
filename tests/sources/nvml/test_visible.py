import pytest

from gputally.model.local import LocalDevice
from gputally.sources.nvml.visible import visible_devices

DEVICES = [
    LocalDevice(uuid="GPU-a1", index=0),
    LocalDevice(uuid="GPU-a2", index=1),
    LocalDevice(uuid="GPU-b", index=2, partitioned=True),
    LocalDevice(uuid="GPU-b", index=2, instance="1", instance_uuids=("MIG-x", "MIG-y")),
    LocalDevice(uuid="GPU-b", index=2, instance="5", instance_uuids=("MIG-z",)),
]


@pytest.mark.parametrize(
    ("variable", "keys"),
    [
        ("1,0", ["GPU-a2", "GPU-a1"]),
        ("0,-1,1", ["GPU-a1"]),
        ("0,0", ["GPU-a1"]),
        ("GPU-a", []),  # A prefix of two cards.
        ("GPU-a2,MIG-y", ["GPU-a2", "GPU-b/1"]),
        ("MIG-GPU-b/5/0", ["GPU-b/5"]),
        ("2", ["GPU-b/1"]),
        ("NoDevFiles", []),
        ("", []),
        ("²", []),
        ("9" * 5000, []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_cudas_rules(variable, keys):
    visible = visible_devices(DEVICES, {"CUDA_VISIBLE_DEVICES": variable})
    assert ["/".join(filter(None, device.key)) for device in visible.devices] == keys


def test_numbers_are_in_doubt_only_among_unlike_cards_in_cudas_own_order():
    unlike = [LocalDevice(uuid=f"GPU-{model}", index=0, model=model) for model in ("t4", "a100")]
    by_number = {"CUDA_VISIBLE_DEVICES": "0"}
    assert visible_devices(unlike, by_number).assumed
    assert not visible_devices(unlike, by_number | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).assumed
    assert not visible_devices(unlike, {"CUDA_VISIBLE_DEVICES": "GPU-t4"}).assumed
    assert not visible_devices(DEVICES[:2], by_number).assumed
