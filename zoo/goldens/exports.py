"""A golden in the formats that other projects' own checks read."""

from pathlib import Path

from refzoo.loaders.sources import Source
from refzoo.ops.errors import require

from .golden_file import read_golden
from .llama_logits import write_results
from .transcribe_cpp import write_dump


def export_golden(golden: Source, out: Source, model: Source | None = None) -> Path:
    """A text golden becomes a `llama-results` GGUF; a speech golden, a transcribe.cpp dump folder with tolerances.

    `model` stands in for the golden's source. `llama-results --check` wants it spelt as its own `-m` is.
    """
    reference, path = read_golden(golden), Path(out).expanduser()
    source, task = str(model or reference.about["model"]["source"]), reference.about["task"]
    require(task != "decision", f"{reference.path}: no other project has a format for decision goldens")
    require(
        path.resolve() not in (reference.path.resolve(), Path(source).resolve()),
        f"{path}: this would overwrite an input",
    )
    if task == "text":
        write_results(reference, path, source)
    else:
        write_dump(reference, reference.open_model(model), path)
    return path
