"""Shortening a huge text to the part that a model reads, since a tokenizer works through all that it is given."""

from gpucore.formats.encoder import Encoder

_BLOCK = 256  # characters; over the 100 from which WordPiece takes any word as unknown
_MARGIN = 64  # further tokens of text that must leave the first ones as they are
_SPARSE = 2  # tokens; a block with more is not one long gap or one unknown word
_UNIT = 32  # characters in the longest unit whose repeats are looked for
_CYCLE = 16  # characters in SentencePiece's longest token, and so repeats after which a run's tokens recur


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
            ids = encoder.encode(head := "".join(kept))
            if len(ids) > limit and encoder.is_unigram and (unit := _repeated_unit(block)):
                return _through_repeats(encoder, head, text, start + _BLOCK, unit, limit)
            if len(ids) > limit and ids[:limit] == settled:
                return head
            settled, goal = ids[:limit], tokens + max(_MARGIN, tokens // 8)
    return "".join(kept)


def _adds_nothing(encoder: Encoder, before: str, block: str) -> bool:
    # The letters tell white space, which parts them, from characters that are dropped.
    return encoder.encode(f"a{before}a") == encoder.encode(f"a{before}{block}{before}a")


def _repeated_unit(block: str) -> int | None:
    """The length of what a block repeats within one word, as in "hahaha"."""
    if " " in block or len(block) < _BLOCK:
        return None
    return next((size for size in range(1, _UNIT + 1) if block[size:] == block[:-size]), None)


def _through_repeats(encoder: Encoder, head: str, text: str, cut: int, unit: int, limit: int) -> str:
    """`head`, which stops at `cut` within a run of repeats, and a stand-in for the rest of the run.

    Unigram puts a run's odd remainder at its start, so only whole cycles of tokens may be left out.
    """
    end = cut
    while text[end : end + _BLOCK] == text[end - unit : end - unit + _BLOCK] and end < len(text):
        end += _BLOCK
    repeats, odd = divmod(end - cut, unit)

    def shortened(repeats: int) -> str:
        return head + text[cut : cut + odd + repeats * unit] + text[end : end + 2 * _BLOCK]

    if repeats > 2 * _CYCLE:
        starts = [encoder.encode(shortened(few))[:limit] for few in range(2 * _CYCLE)]
        cycles = (cycle for cycle in range(1, _CYCLE + 1) if starts[cycle:] == starts[:-cycle])
        repeats %= next(cycles, repeats + 1)
    return shortened(repeats)
