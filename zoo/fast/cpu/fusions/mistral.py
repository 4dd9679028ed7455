"""`models/mistral.py` adds no code to the classes that it builds on."""

from refzoo.models import Mistral

from ..restated import DIGESTS
from . import MODELS
from .decoder import language_model

MODELS[Mistral] = language_model
DIGESTS["refzoo.models.mistral"] = "81abb87eb157057d"
