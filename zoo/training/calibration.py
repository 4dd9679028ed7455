"""Temperatures for a decision model, fitted on rows that it was not trained on."""

import warnings
from pathlib import Path
from typing import Unpack

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.saving import check_target
from refzoo.ops.errors import require

from ..loading import LoadOptions, as_model
from ..model import AnyModel
from .data_files import Data
from .decision_rows import GivenQuestion
from .fields import Columns
from .figures import Figures
from .methods import working_copy
from .tasks import training_task


def calibrate(
    model: AnyModel | Source,
    data: Data,
    output: Source,
    quant: str | None = None,
    question: GivenQuestion | None = None,
    *,
    columns: Columns | None = None,
    **load_options: Unpack[LoadOptions],
) -> Figures:
    """Fits a temperature for each question type in `data`, and writes the model with them."""
    calibrated = working_copy(as_model(model, **load_options))
    check_target(output, quant, calibrated.config)
    if calibrated.adapter:
        is_in_place = user_path(output).resolve() == Path(calibrated.source).resolve()
        advice = "to keep an adapter, calibrate as it is trained, with finetune --calibrate"
        require(not is_in_place, f"{output}: calibrate writes a whole model, which cannot replace an adapter; {advice}")
        warnings.warn(f"{output} will be a whole model, with the adapter merged into its base; {advice}", stacklevel=2)
    job = training_task(calibrated, question=question, columns=columns)
    fitted = job.fit_temperatures(job.held_out(data))
    path = calibrated.save(output, quant)
    return Figures(output=str(path), **fitted)
