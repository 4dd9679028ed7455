"""Twelve bugs of serving engines, each from a public thread, planted in the paged engine."""

import math

import numpy as np

from paged_engine import PAGE, Engine


class UnchainedHash(Engine):
    """https://github.com/vllm-project/aibrix/pull/2330"""

    def page_hash(self, parent, ids):
        return super().page_hash(0 if len(ids) == PAGE else parent, ids)

    def reuse_prefix(self, row):
        for end, key in enumerate(self.hashes(row.prompt[:-1]), 1):
            if end % PAGE == 0 and end == row.hit + PAGE and key in self.cached:
                row.table.append(self.cached[key])
                row.hit = end
        row.tokens = row.prompt[: row.hit]


class HashWithoutLastToken(Engine):
    """https://github.com/kekzl/imp/issues/1301"""

    def page_hash(self, parent, ids):
        return super().page_hash(parent, [len(ids), *ids[: PAGE - 1]])


class NoCopyOnWrite(Engine):
    """https://github.com/Avarok-Cybersecurity/atlas/issues/1193"""

    def copy_on_write(self, row, number):
        pass


class PositionsRestartAfterHit(Engine):
    """https://github.com/vllm-project/vllm-metal/pull/144"""

    def row_positions(self, row):
        return self.new_indices(row) - row.hit


class ChunkWrittenFromPageStart(Engine):
    """https://github.com/tenstorrent/vllm-tt-plugin/issues/74"""

    def write_slots(self, row):
        indices = self.new_indices(row)
        return self.slots_of(row, indices if row.logits else indices - indices[0] % PAGE)


class TopLeftMask(Engine):
    """https://github.com/pytorch/executorch/pull/21749"""

    def mask(self, row, indices):
        count = len(self.work[row])
        return indices <= np.arange(count)[:, None] if count > 1 else super().mask(row, indices)


class BaseTwoLogSums(Engine):
    """https://github.com/vllm-project/vllm/pull/52796"""

    def merge(self, outputs, log_sums):
        return super().merge(outputs, log_sums / math.log(2))


class LongestRowsPosition(Engine):
    """https://github.com/scouzi1966/maclocal-api/issues/92"""

    def row_positions(self, row):
        if not row.logits:
            return self.new_indices(row)
        return self.new_indices(row) + max(len(other.tokens) for other in self.work if other.logits) - len(row.tokens)


class PaddingIsStored(Engine):
    """https://github.com/vllm-project/vllm/issues/43810"""

    def store(self, layer, slots, keys_and_values):
        super().store(layer, slots, keys_and_values)
        if all(row.logits for row in self.work) and len(self.work).bit_count() > 1:
            self.pool[layer][:, -1] = 0  # The rows that pad a batch to a power of two have slot -1.


class RollbackTooFar(Engine):
    """https://github.com/lablup/mlxcel/issues/994"""

    def roll_back(self, row, count):
        super().roll_back(row, count + 2 if count else 0)


class RejectedPageStaysCached(Engine):
    """https://github.com/vllm-project/vllm/pull/12333"""

    def roll_back(self, row, count):
        self.publish(row, row.tokens[: len(row.tokens) // PAGE * PAGE])
        super().roll_back(row, count)


class HeadTileCrossesGroups(Engine):
    """https://github.com/FlashML-org/FreeToken/pull/177, with tiles of 4 heads in place of 16."""

    def shared_heads(self):
        tile = min(4, self.heads // self.kv_heads)
        return super().shared_heads()[np.arange(self.heads) // tile * tile]


BUGS = {bug.__name__: bug for bug in Engine.__subclasses__()}
