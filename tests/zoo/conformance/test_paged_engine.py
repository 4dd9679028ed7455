"""A paged engine passes the cases for serving engines, and each of its bugs fails one and is named from the logits."""

from functools import partial

import pytest

import paged_engine
import refzoo
from paged_bugs import BUGS

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]

# Each bug's thread is in its docstring.
NAMED = {
    "UnchainedHash": ("prefix-moved", "pages of 16 are found by their own tokens, whatever came before them"),
    "HashWithoutLastToken": ("prefix-alike", "64 tokens are taken from request 0, which has 63 in common"),
    "NoCopyOnWrite": ("prefix-part", "request 1 wrote over a cached prefix of 47 tokens, from position 41"),
    "PositionsRestartAfterHit": ("prefix-pages", "positions that start again at 0 after a cached prefix of 64"),
    "ChunkWrittenFromPageStart": ("length-64", "after a chunk that ends at 56 tokens, they are written from"),
    "TopLeftMask": ("length-64", "a causal mask that starts again at slot 0 after a chunk that ends at 56 tokens"),
    "BaseTwoLogSums": ("ragged-batch", "from parts of 32 keys: their log-sum-exps are in base 2"),
    "LongestRowsPosition": ("ragged-batch", "a row that has the position of request 1"),
    "PaddingIsStored": ("batch-prefix", "or that padding writes over: position 15 has zeros"),
    "RollbackTooFar": ("rollback", "a rollback that also drops 2 of the kept tokens"),
    "RejectedPageStaysCached": ("rollback-prefix", "still lists tokens that request 0 rejected"),
    # With two groups of 7 heads, tiles of 4 give the first 8 heads the first group's keys.
    "HeadTileCrossesGroups": ("head-size-64", "head grouping in runs of 8 query heads"),
}
CASES = {"batch-9", "rollback-batch", *(case for case, _ in NAMED.values())}


@pytest.fixture(scope="module")
def suite(tmp_path_factory, write_only):
    return write_only(tmp_path_factory.mktemp("suite"), CASES)


def test_the_clean_engine_passes(suite):
    results = refzoo.check(suite, paged_engine.main, features="rollback")
    assert results.counts["passed"] == len(CASES), str(results)


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_caught_and_named(suite, bug):
    only, cause = NAMED[bug]
    port = partial(paged_engine.main, engine=BUGS[bug])
    (case,) = refzoo.check(suite, port, only=only, features="rollback").cases
    assert case["status"] == "failed"
    assert case["likely_cause"].startswith("This matches"), case
    assert cause in case["likely_cause"]
