"""Which device each of a model's tensors goes to."""

from collections import Counter
from collections.abc import Mapping

import torch

Device = torch.device | str
Devices = Device | Mapping[str, Device | int]  # one device, a map of module paths, or "auto"
CPU = torch.device("cpu")


class DeviceMap(dict[str, torch.device]):
    """A device by module path. A path covers all that is inside it, and "" covers the whole model."""

    @classmethod
    def all_on(cls, device: torch.device) -> "DeviceMap":
        return cls({"": device})

    def find(self, path: str) -> torch.device | None:
        """That of the nearest entry at or above a module or a tensor."""
        while path and path not in self:
            path, _, _ = path.rpartition(".")
        return self.get(path)

    def of(self, path: str) -> torch.device:
        device = self.find(path)
        assert device, f"the map does not cover {path}"
        return device

    def totals(self, sizes: Mapping[str, int]) -> Counter[torch.device]:
        """The bytes on each device, from those of each tensor."""
        totals: Counter[torch.device] = Counter()
        for name, size in sizes.items():
            totals[self.of(name)] += size
        return totals
