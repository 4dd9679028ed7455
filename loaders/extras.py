"""Optional dependencies: whether they work, and the command that installs them."""

import pkgutil
import shlex
import shutil
import sys
from collections.abc import Collection
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

from refzoo.ops.errors import RefzooError


class Package(NamedTuple):
    name: str  # as pip knows it
    module: str
    member: str  # An emptied package still imports, so the check asks for something in it.


EXTRAS = {
    "train": (
        Package("accelerate", "accelerate", "Accelerator"),
        Package("peft", "peft", "LoraConfig"),
        Package("jiwer", "jiwer", "wer"),
        Package("pyarrow", "pyarrow", "Table"),
    ),
    "fast": (
        Package("llvmlite", "llvmlite", "binding.Target"),
        Package("numba", "numba", "cfunc"),
    ),
    "llama": (Package("llama-cpp-python", "llama_cpp", "Llama"),),
    "notebooks": (Package("matplotlib", "matplotlib", "figure.Figure"),),
}


def has_extra(extra: str) -> bool:
    """Whether the extra's packages are installed and can be imported."""
    return _fault(extra) is None


def require_extra(extra: str, feature: str, only: Collection[str] | None = None) -> None:
    """`only` names the packages that the feature uses. The check imports each, and some take seconds."""
    fault = _fault(extra, only)
    if fault:
        raise RefzooError(f"{feature} needs {fault}")


def _fault(extra: str, only: Collection[str] | None = None) -> str | None:
    """Names what is missing or broken, and ends in the command that mends it."""
    packages = [package for package in EXTRAS[extra] if only is None or package.name in only]
    missing = [package.name for package in packages if find_spec(package.module) is None]
    if missing:
        command = _pip("install", *_requirements(extra))
        return f"the extra '{extra}' (not installed: {', '.join(missing)}); run {command}"
    for package in packages:
        try:
            pkgutil.resolve_name(f"{package.module}.{package.member}")
        except Exception as error:  # Importing a damaged package can raise anything.
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            # `--force-reinstall` would fetch every dependency again, and torch is one of them.
            command = f"{_pip('uninstall', package.name)} && {_pip('install', *_requirements(extra))}"
            return f"{package.name}, which is installed but broken ({cause}); run {command}"
    return None


def _requirements(extra: str) -> list[str]:
    """The extra's own requirements. refzoo is on no index, so pip could not be asked for `refzoo[extra]`."""
    try:
        declared = metadata.requires("refzoo") or []
    except metadata.PackageNotFoundError:
        return [package.name for package in EXTRAS[extra]]
    marker = f'; extra == "{extra}"'
    return [line.removesuffix(marker) for line in declared if line.endswith(marker)]


def _pip(action: str, *arguments: str) -> str:
    """A shell command that acts on this interpreter's environment, whichever one the user's shell has activated."""
    command = shlex.join([sys.executable, "-m", "pip", action, *arguments])
    if find_spec("pip"):
        return command
    # uv makes environments that have no pip.
    if shutil.which("uv"):
        return shlex.join(["uv", "pip", action, "--python", sys.executable, *arguments])
    return f"{shlex.join([sys.executable, '-m', 'ensurepip'])} && {command}"
