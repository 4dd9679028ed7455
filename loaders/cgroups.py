"""The memory that Linux's control groups leave to this process, in a container or a batch job for instance."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROCESS = Path("/proc/self")


class Room(NamedTuple):
    """The bytes that are left under one set of limits."""

    ram: float = math.inf
    swap: float = math.inf
    together: float = math.inf  # under a limit on the sum of RAM and swap


class Mount(NamedTuple):
    group: Path  # A container often mounts only its own branch of the tree, which starts at this group.
    folder: Path
    file_system: str
    options: list[str]


def cgroup_rooms() -> list[Room]:
    """One for the process's own group and one for each ancestor, since the limits of all of them apply."""
    groups = _own_groups()
    rooms: list[Room] = []
    for mount in _mounts():
        if mount.file_system == "cgroup2" and "" in groups:
            rooms += map(_version_2_room, _lineage(groups[""], mount))
        elif mount.file_system == "cgroup" and "memory" in mount.options and "memory" in groups:
            rooms += map(_version_1_room, _lineage(groups["memory"], mount))
    return rooms


def _version_1_room(folder: Path) -> Room:
    statistics = _statistics(folder)
    # The kernel drops cached files before it refuses memory, so they do not count as used.
    cached = statistics.get("total_active_file", 0) + statistics.get("total_inactive_file", 0)

    def left(counter: str, inherited: str) -> float:
        # The inherited limit includes those of the ancestors that a container cannot see.
        limit = min(_number(folder / f"{counter}.limit_in_bytes", math.inf), statistics.get(inherited, math.inf))
        return limit - _number(folder / f"{counter}.usage_in_bytes", 0) + cached

    return Room(
        ram=left("memory", "hierarchical_memory_limit"),
        together=left("memory.memsw", "hierarchical_memsw_limit"),
    )


def _version_2_room(folder: Path) -> Room:
    statistics = _statistics(folder)
    cached = sum(statistics.get(name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
    # A process that stays above `memory.high` is not killed, but it is slowed almost to a halt.
    limit = min(_number(folder / "memory.max", math.inf), _number(folder / "memory.high", math.inf))
    return Room(
        ram=limit - _number(folder / "memory.current", 0) + cached,
        swap=_number(folder / "memory.swap.max", math.inf) - _number(folder / "memory.swap.current", 0),
    )


def _own_groups() -> dict[str, Path]:
    """The process's group under each controller. Version 2 has a single tree, which goes by the empty name."""
    groups = {}
    for line in _lines(PROCESS / "cgroup"):
        _, controllers, group = line.split(":", 2)
        for controller in controllers.split(","):
            groups[controller] = Path(group)
    return groups


def _mounts() -> Iterator[Mount]:
    """Reads the format that the manual page proc_pid_mountinfo(5) describes."""
    for line in _lines(PROCESS / "mountinfo"):
        place, _, source = line.partition(" - ")
        group, folder = map(_unescape, place.split(" ")[3:5])
        file_system, *_, options = source.split(" ")
        yield Mount(Path(group), Path(folder), file_system, options.split(","))


def _unescape(path: str) -> str:
    """The kernel writes a space or a backslash in a mount's path as an octal number."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _lineage(group: Path, mount: Mount) -> list[Path]:
    """The folders of `group` and of its ancestors, as far as the mount shows them."""
    if ".." in group.parts or not group.is_relative_to(mount.group):
        return []
    inside = group.relative_to(mount.group)
    return [mount.folder / level for level in (inside, *inside.parents)]


def _statistics(folder: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, _lines(folder / "memory.stat"))}


def _number(file: Path, default: float) -> float:
    """Gives `default` where the file is absent or says "max"."""
    text = "".join(_lines(file))
    return int(text) if text.isdigit() else default


def _lines(file: Path) -> list[str]:
    """Which files exist and can be read depends on the kernel and on the group's controllers."""
    try:
        text = file.read_text(errors="surrogateescape")
    except OSError:
        return []
    return [line for line in text.split("\n") if line]
