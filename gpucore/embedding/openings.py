"""Shortening a huge text to the part that a model reads, since a tokenizer works through all that it is given."""

from gpucore.formats.encoder import Encoder

_BLOCK = 256  # characters; over the 100 from which WordPiece takes any word as unknown
_MARGIN = 64  # further tokens of text that must leave the first ones as they are
_SPARSE = 2  # tokens; a block with more is not one long gap or one unknown word


def opening(encoder: Encoder, text: str, limit: int) -> str:
    """A short text whose first `limit` tokens are those of `text`, and which has more only if that has.

    It ends where more text no longer changes those tokens. It leaves out the middle of any stretch that makes no
    more tokens for being longer: white space, dropped characters, or one unknown word.
    """
    special = len(encoder.encode(""))
    kept: list[str] = []
    idle: set[str] = set()  # characters that add nothing after the last block kept
    tokens, goal, sparse = 0, limit + 1, False
    settled: list[int] = []
    for start in range(0, len(text), _BLOCK):
        block = text[start : start + _BLOCK]
        if idle.issuperset(block):
            continue
        count = len(encoder.encode(block)) - special
        if sparse and count <= _SPARSE and _adds_nothing(encoder, kept[-1], block):
            idle.update(block)
            continue
        kept.append(block)
        idle.clear()
        tokens, sparse = tokens + count, count <= _SPARSE
        if tokens >= goal:
            ids = encoder.encode("".join(kept))
            if len(ids) > limit and ids[:limit] == settled:
                break
            settled, goal = ids[:limit], tokens + max(_MARGIN, tokens // 8)
    return "".join(kept)


def _adds_nothing(encoder: Encoder, before: str, block: str) -> bool:
    # The letters tell white space, which parts them, from characters that are dropped.
    return encoder.encode(f"a{before}a") == encoder.encode(f"a{before}{block}{before}a")
