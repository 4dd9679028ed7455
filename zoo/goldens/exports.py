"""A golden in the formats that other projects' own checks read."""

from pathlib import Path

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path

from .stored_golden import read_golden


def export_golden(
    golden: Source, out: Source, model: Source | None = None, *, revision: str | None = None, base: Source | None = None
) -> Path:
    """A text golden becomes a `llama-results` GGUF; a speech golden, a transcribe.cpp dump folder with tolerances.

    `model`, `revision` and `base` stand in for the golden's own. `llama-results --check` wants `model` spelt as its
    `-m` is.
    """
    reference = read_golden(golden)
    path = user_path(out)
    reference.about.run_class.export(reference, path, model, revision, base)
    return path
