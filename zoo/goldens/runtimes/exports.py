"""A golden in the formats that other projects' own checks read."""

from pathlib import Path

from refzoo.goldens.record.stored_golden import read_golden
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.errors import RefzooError, require

from .llama_logits import write_results
from .transcribe_cpp import require_dump_folder, write_dump


def export_golden(
    golden: Source, out: Source, model: Source | None = None, *, revision: str | None = None, base: Source | None = None
) -> Path:
    """A text golden becomes a `llama-results` GGUF; a speech golden, a transcribe.cpp dump folder with tolerances.

    `model`, `revision` and `base` stand in for the golden's own. `llama-results --check` wants `model` spelt as its
    `-m` is.
    """
    reference = read_golden(golden)
    path = user_path(out)
    task = reference.about.task
    if task == "text":
        require(revision is None and base is None, "a text golden's export opens no model; leave out base and revision")
        write_results(reference, path, str(model or reference.found(reference.about.model.source)))
    elif task == "speech":
        require_dump_folder(path)
        write_dump(reference, reference.open_model(model, revision=revision, base=base), path)
    else:
        raise RefzooError(f"{reference.path}: no other project has a format for {task} goldens")
    return path
