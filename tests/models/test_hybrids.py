"""The families whose layers mostly keep a recurrent state: Qwen3.5 and LFM2."""

from support.families import checks_of
from support.hybrids import CASES

TestHybrids = checks_of(CASES)
