"""`models/qwen3_5_moe.py`, whose blocks are Qwen3.5's."""

from refzoo.models.qwen3_5_moe import Qwen3_5Moe

from ..restated import DIGESTS
from . import MODELS
from .decoder import language_model

MODELS[Qwen3_5Moe] = language_model
DIGESTS["refzoo.models.qwen3_5_moe"] = "2cff3bcdbf4c1288"
