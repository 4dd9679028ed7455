# The public names. Type checkers read this file, and so does `__init__.py` when it runs.

from . import models as models
from . import ops as ops
from . import plots as plots
from .classifying.classifying import ClassifierModel as ClassifierModel
from .classifying.reranking import RerankModel as RerankModel
from .conformance.checking import check as check
from .conformance.writing import suite as suite
from .decision.answering import DecisionModel as DecisionModel
from .decoding import Sampling as Sampling
from .decoding import generate_tokens as generate_tokens
from .embedding.embedding import EmbeddingModel as EmbeddingModel
from .exploring.patching import patching_effects as patching_effects
from .goldens.comparison import assert_matches as assert_matches
from .goldens.comparison import compare as compare
from .goldens.exports import export_golden as export_golden
from .goldens.golden_file import golden as golden
from .goldens.vectors import op_vectors as op_vectors
from .hooks import capture as capture
from .hooks import patch as patch
from .inspection import inspect as inspect
from .loading import load as load
from .loading import load_config as load_config
from .loading import load_state_dict as load_state_dict
from .loading import load_tokenizer as load_tokenizer
from .ops.errors import RefzooError as RefzooError
from .sites import Site as Site
from .speech.audio import read_audio as read_audio
from .speech.transcribing import SpeechModel as SpeechModel
from .speech.transcript import Transcript as Transcript
from .steps import CachedStep as CachedStep
from .text.generation import Generation as Generation
from .text.language import LanguageModel as LanguageModel
from .tiny_models import tiny as tiny
from .tiny_models import tiny_config as tiny_config
from .tiny_models import tiny_model as tiny_model
from .training.balance import balance_loss as balance_loss
from .training.balance import router_logits as router_logits
from .training.calibration import calibrate as calibrate
from .training.evaluation import drift as drift
from .training.evaluation import evaluate as evaluate
from .training.finetuning import finetune as finetune
from .training.losses import decision_loss as decision_loss
from .training.losses import next_token_loss as next_token_loss
from .training.tasks import training_task as training_task

__version__: str
