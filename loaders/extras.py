"""Optional dependencies, and the command that installs them."""

import shlex
import sys
from collections.abc import Collection
from importlib import import_module, metadata

from refzoo.ops.errors import RefzooError

# The modules of each extra.
EXTRAS = {
    "train": ("accelerate", "peft", "jiwer", "pyarrow", "whisper_normalizer"),
    "fast": ("numba",),
    "llama": ("llama_cpp",),
    "notebooks": ("matplotlib",),
}


def require_extra(extra: str, feature: str, only: Collection[str] | None = None) -> None:
    """`only` names the modules that the feature uses. The check imports each, and some take seconds."""
    for module in only or EXTRAS[extra]:
        try:
            import_module(module)
        except ImportError as error:
            raise RefzooError(f"{feature} needs the extra '{extra}' ({error}); run {_install_command(extra)}") from None


def _install_command(extra: str) -> str:
    """It lists the extra's requirements. refzoo is on no index, so pip could not be asked for `refzoo[extra]`."""
    marker = f'; extra == "{extra}"'
    requirements = [line.removesuffix(marker) for line in metadata.requires("refzoo") or [] if line.endswith(marker)]
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
