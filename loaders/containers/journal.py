"""Swaps several files of a folder so that a kill at any point can be undone.

For the length of the swap, the writer's scratch folder is the folder's journal, under a fixed name:

    .refzoo-saving/arriving.json   the names of all the new files
    .refzoo-saving/new/            those that have not yet moved in
    .refzoo-saving/old/            the files that have moved out, under their own names

The swap is complete once new/ is empty. Until then, whoever finds the journal of a dead writer undoes it.
"""

import errno
import os
import shlex
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from refzoo.ops.errors import RefzooError, blame, require

from .destinations import check_member, is_inside
from .json_files import read_json, write_json
from .scratch import PREFIX, files_under, scratch_folder, sync_folder, sync_tree, writer_of
from .settings import Settings

JOURNAL = f"{PREFIX}saving"
ARRIVING = "arriving.json"
PATIENCE_SECONDS = 2.0  # A swap is a few renames, so a live one is worth waiting for.
POLL_SECONDS = 0.01

# Given a folder and the names that arrive in it, this gives the other names that must go. It may refuse the swap.
Leaving = Callable[[Path, list[str]], Iterable[str]]


def swap(scratch: Path, root: Path, leaving: Leaving) -> None:
    """Moves the files under `scratch`/new into `root`, all or none."""
    journal = root / JOURNAL
    arriving = files_under(scratch / "new")
    with (scratch / ARRIVING).open("ab") as file:
        write_json(scratch / ARRIVING, {"names": arriving})
        os.fsync(file.fileno())
    sync_tree(scratch)
    ours = scratch.stat()
    try:
        _claim(scratch, root)
        sync_folder(root)
        for name in arriving:
            check_member(root, name)
        departing = {name for name in (*leaving(root, arriving), *arriving) if _is_member(root, name)}
        _move(reversed(_configs_last(departing)), root, journal / "old")
        _move(_configs_last(arriving), journal / "new", root)
    finally:
        if os.path.lexists(journal) and os.path.samestat(ours, journal.stat()):
            _close(root, scratch)
    for name in departing:
        for folder in Path(name).parents[:-1]:
            with suppress(OSError):  # Only a folder that the swap has emptied goes.
                (root / folder).rmdir()


def recover(root: Path) -> None:
    """Returns once no swap is under way in `root`. It waits for a live one, and undoes one that a kill cut off."""
    journal = root / JOURNAL
    deadline = time.monotonic() + PATIENCE_SECONDS
    while os.path.lexists(journal):
        with blame(root), writer_of(journal) as writer:
            if writer == "dead":
                with scratch_folder(root) as trash:
                    _close(root, trash / "journal")
            elif time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            elif writer == "alive":
                raise RefzooError("another process is saving into this folder; try again when it has finished")
            else:
                raise RefzooError(f"a save into this folder is unfinished. If it has stopped, {_remedy(root)}")


def _claim(scratch: Path, root: Path) -> None:
    """Makes `scratch` the journal. A rename onto another writer's journal fails, so swaps take turns."""
    while True:
        recover(root)
        try:
            os.rename(scratch, root / JOURNAL)
            return
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise


def _close(root: Path, trash: Path) -> None:
    """Undoes the swap unless it is complete, and then moves the journal to `trash`."""
    journal = root / JOURNAL
    try:
        arrived, departed = _to_undo(root)
        _move(reversed(arrived), root, journal / "new")
        _move(departed, journal / "old", root)
        os.rename(journal, trash)
    except OSError as error:
        cause = f"a save into this folder was cut off, and could not be tidied up ({error.strerror})"
        raise RefzooError(f"{cause}; {_remedy(root)}") from error
    sync_folder(root)


def _to_undo(root: Path) -> tuple[list[str], list[str]]:
    """The new files that are in `root` and must go back, and the old files that must return."""
    journal = root / JOURNAL
    is_ours = os.access(journal, os.R_OK | os.X_OK)
    require(is_ours, "another user's save into this folder is unfinished; their next refzoo command on it repairs it")
    waiting = files_under(journal / "new")
    if not waiting:
        return [], []
    arriving = Settings(read_json(journal / ARRIVING)).texts("names")
    arrived = [name for name in arriving if name not in waiting and _is_member(root, name)]
    departed = files_under(journal / "old")
    # A journal can come with a downloaded folder, and must not reach any file outside it.
    places = [f"{side}/{name}" for side in (".", f"{JOURNAL}/new", f"{JOURNAL}/old") for name in arrived + departed]
    require(all(is_inside(root, place) for place in places), f"{journal} leads outside the folder; delete it")
    in_the_way = [name for name in departed if name not in arrived and os.path.lexists(root / name)]
    cause = f"a save into this folder was cut off, and {', '.join(in_the_way)} came here afterwards"
    advice = f"move them away to get the earlier model back from {journal / 'old'}, or delete {journal} to give it up"
    require(not in_the_way, f"{cause}; {advice}")
    return _configs_last(arrived), _configs_last(departed)


def _remedy(root: Path) -> str:
    """The shell's commands for what `_close` does."""
    arrived, departed = _to_undo(root)
    commands = [["mv", f"./{name}", f"{JOURNAL}/new/{name}"] for name in arrived]
    commands += [["mv", f"{JOURNAL}/old/{name}", f"./{name}"] for name in departed]
    folders = sorted({os.path.dirname(command[-1]) for command in commands})
    script = [["cd", str(root.absolute())], ["mkdir", "-p", ".", *folders], *commands, ["rm", "-r", JOURNAL]]
    return "this makes it whole again:\n  " + " &&\n  ".join(shlex.join(command) for command in script)


def _is_member(root: Path, name: str) -> bool:
    """Whether the name is a file or a link of the folder's own."""
    return is_inside(root, name) and os.path.lexists(root / name) and not os.path.isdir(root / name)


def _configs_last(names: Iterable[str]) -> list[str]:
    """A config leaves first and arrives last, so that other programs find no model in place of half of one."""
    return sorted(names, key=lambda name: (PurePosixPath(name).name == "config.json", name == "config.json", name))


def _move(names: Iterable[str], origin: Path, destination: Path) -> None:
    """Moves files one by one, and has them on the disk before it returns."""
    touched = {origin, destination, destination.parent}
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(origin / name, destination / name)
        touched |= {(origin / name).parent, (destination / name).parent}
    for folder in touched:
        sync_folder(folder)
