"""`models/qwen2.py` adds no code to the classes that it builds on."""

from refzoo.models import Qwen2

from ..restated import DIGESTS
from . import MODELS
from .decoder import language_model

MODELS[Qwen2] = language_model
DIGESTS["refzoo.models.qwen2"] = "ffe9d29daaac3941"
