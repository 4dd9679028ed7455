"""A golden in the formats that other projects' own checks read."""

from pathlib import Path

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.errors import require

from .llama_logits import write_results
from .stored_golden import read_golden
from .transcribe_cpp import require_dump_folder, write_dump


def export_golden(golden: Source, out: Source, model: Source | None = None, *, revision: str | None = None) -> Path:
    """A text golden becomes a `llama-results` GGUF; a speech golden, a transcribe.cpp dump folder with tolerances.

    `model` and `revision` stand in for the golden's own. `llama-results --check` wants `model` spelt as its `-m` is.
    """
    reference = read_golden(golden)
    path = user_path(out)
    task = reference.about.task
    require(task != "decision", f"{reference.path}: no other project has a format for decision goldens")
    if task == "text":
        require(revision is None, "a text golden is exported without opening its model; leave out revision")
        write_results(reference, path, str(model or reference.about.model.source))
    else:
        require_dump_folder(path)
        write_dump(reference, reference.open_model(model, revision), path)
    return path
