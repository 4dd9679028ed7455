"""`models/qwen3_moe.py`, whose blocks are Qwen3's."""

from refzoo.models.qwen3_moe import Qwen3Moe

from ..restated import DIGESTS
from . import MODELS
from .decoder import language_model

MODELS[Qwen3Moe] = language_model
DIGESTS["refzoo.models.qwen3_moe"] = "2aa1bb8902cc92c2"
