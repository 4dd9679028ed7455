"""What the experiments share: one input or a list of them, batches without padding, and tokens by name."""

from collections.abc import Iterator, Sequence
from numbers import Number

from refzoo.arguments import require_count
from refzoo.batching import TOKENS_IN_A_BATCH, TokenRow, sorted_batches
from refzoo.loaders.plain_numbers import is_array, plain
from refzoo.model import AnyModel
from refzoo.ops.errors import blame, require

ROWS_IN_A_BATCH = 128
TOKENS_WITH_GRADIENTS = 512  # in a batch that keeps its activations for a backward pass


def rows_of(model: AnyModel, given: object, name: str) -> list[TokenRow]:
    """A row for each input. `name` is the argument's, for errors."""
    if not isinstance(given, list | tuple) or _is_one_input(model, given):
        with blame(name):
            return [model.one_row(given)]
    rows = []
    for index, one in enumerate(given):
        with blame(f"{name}[{index}]"):
            rows.append(model.one_row(one))
    return rows


def _is_one_input(model: AnyModel, items: Sequence[object]) -> bool:
    """Ids, samples, and a reranker's query and document are lists too. The model refuses an empty one."""
    if model.task == "rerank" and all(isinstance(item, str) for item in items):
        return True
    return not items or any(not is_array(item) and isinstance(plain(item), Number) for item in items)


def even_batches(rows: Sequence[TokenRow], batch_size: int, tokens: int = TOKENS_IN_A_BATCH) -> Iterator[list[int]]:
    """The indices of rows of one length. With no padding, index -1 is each row's last token, in a user's hook too."""
    kinds = [(row.kind, len(row.ids)) for row in rows]
    return sorted_batches([row.size for row in rows], require_count("batch_size", batch_size), tokens, kinds=kinds)


def token_id(model: AnyModel, token: object, vocabulary: int) -> int:
    """`token` is an id, or a text that is one token when it follows others."""
    if isinstance(token, str):
        ids = model.tokenizer.encode_following(token)
        require(len(ids) == 1, f"{token!r} is not one token, but {model.tokenizer.pieces(ids)}; give one, or its id")
        token = ids[0]
    number = require_count("a token's id", token, least=0)
    require(number < vocabulary, f"a token's id must be from 0 to {vocabulary - 1}, not {number}")
    return number
