"""Optional dependencies."""

from importlib.util import find_spec

from refzoo.ops.errors import require

EXTRAS = {
    "train": ("accelerate", "peft", "jiwer"),
    "fast": ("numba",),
    "llama": ("llama_cpp",),
    "notebooks": ("matplotlib",),
}


def has_extra(extra: str) -> bool:
    return all(find_spec(package) for package in EXTRAS[extra])


def require_extra(extra: str, feature: str) -> None:
    command = f"pip install 'refzoo[{extra}]' (in a checkout: pip install '.[{extra}]')"
    require(has_extra(extra), f"{feature} needs {', '.join(EXTRAS[extra])}; run {command}")
