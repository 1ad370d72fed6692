"""The devices that CUDA will offer a command, by NVIDIA's rules for CUDA_VISIBLE_DEVICES."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from gputally.model.local import LocalDevice

_OLD_MIG_NAME = re.compile(r"MIG-(GPU-[^/]+)/(\d+)/\d+")


class Visible(Struct, kw_only=True):
    devices: list[LocalDevice]
    given: bool  # A scheduler or the user chose them for this command.
    assumed: bool = False  # CUDA may number the cards otherwise.


def visible_devices(devices: Sequence[LocalDevice], environment: Mapping[str, str]) -> Visible:
    usable = [device for device in devices if not device.partitioned]
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        in_pod = "KUBERNETES_SERVICE_HOST" in environment
        return Visible(devices=usable, given=in_pod)
    names = [name.strip() for name in listed.split(",")]
    chosen: list[LocalDevice] = []
    for name in names:
        device = _named(name, usable, devices)
        if device is None:  # CUDA ignores this entry and all after it.
            break
        if device not in chosen:
            chosen.append(device)
    # CUDA counts from the fastest card unless told otherwise, and NVML by PCI address.
    mixed = len({device.model for device in devices}) > 1
    reordered = mixed and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    by_number = any(name.isdigit() for name in names)
    on_mig = any(device.partitioned for device in devices)
    return Visible(devices=chosen, given=True, assumed=by_number and (reordered or on_mig))


def _named(
    name: str, usable: Sequence[LocalDevice], devices: Sequence[LocalDevice]
) -> LocalDevice | None:
    cards = [device.uuid for device in devices if device.instance is None]
    if old := _OLD_MIG_NAME.fullmatch(name):
        found = [
            each for each in usable if each.uuid.startswith(old[1]) and each.instance == old[2]
        ]
    elif name.startswith("MIG-"):
        found = [each for each in usable if any(u.startswith(name) for u in each.instance_uuids)]
    else:
        if re.fullmatch(r"[0-9]{1,9}", name):  # Among the cards that this process may open.
            uuids = cards[int(name) : int(name) + 1]
        else:
            uuids = [uuid for uuid in cards if name.startswith("GPU-") and uuid.startswith(name)]
        # Of a card in MIG mode, CUDA takes the first instance.
        found = [each for each in usable if [each.uuid] == uuids][:1]
    return found[0] if len(found) == 1 else None
