"""`models/llama.py` adds no code to the classes that it builds on."""

from refzoo.models import Llama

from ..restated import DIGESTS
from . import MODELS
from .decoder import language_model

MODELS[Llama] = language_model
DIGESTS["refzoo.models.llama"] = "3a64b12f2b49f4ca"
