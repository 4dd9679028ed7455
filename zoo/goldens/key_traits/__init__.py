"""What a golden's keys say about their tensors. A golden may be compared with no model at hand to ask."""

import re
from functools import lru_cache

from . import delta_net, experts, general, speech
from .trait import Trait

__all__ = ["Trait", "has_trait"]

TABLES = (general.PATTERNS, delta_net.PATTERNS, experts.PATTERNS, speech.PATTERNS)


@lru_cache(maxsize=2**16)
def has_trait(key: str, trait: Trait) -> bool:
    return any(re.search(table[trait], key) for table in TABLES if trait in table)
