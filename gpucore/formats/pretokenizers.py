"""How each byte-level vocabulary cuts text into words, by the name that GGUF files give it."""

import attrs


@attrs.frozen
class PreTokenizer:
    patterns: tuple[str, ...]  # applied in turn; merges stay within the words that result
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges say
    add_bos: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(numbers: str, letters: str = r"\p{L}+", signs: str = _SIGNS + r"[\r\n]*") -> str:
    """GPT-4's pattern, which most later ones vary."""
    return f"{_CONTRACTION}|{_LEAD}{letters}|{numbers}|{signs}|{_SPACES}"


def _cased_words(numbers: str, ending: str = "") -> str:
    """GPT-4o's, in which a capital after a small letter starts a word."""
    letters = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{letters}|{numbers}|{_SIGNS}[\r\n/]*|{_SPACES}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_QWEN35 = _words(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # digits in threes from the right

_DEEPSEEK_SCRIPTS = r"[\x{0800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
# The letters that have a case, less those that its authors' tables lacked.
_DEEPSEEK_UNLISTED = (
    r"\x{0560}-\x{0588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{ab6f}"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}\x{{0295}}&&[^{_DEEPSEEK_UNLISTED}]]+",
    r"\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+",
    r"(?<!\s)\s+\z",
    _DEEPSEEK_SCRIPTS,
    _NUMBER,
)
_DEEPSEEK_V3 = (
    _DIGITS,
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
            (_words(_DIGITS),), whole_words=True, add_bos=True
        ),
        "smaug-bpe dbrx chatglm-bpe": PreTokenizer((_words(_DIGITS),)),
        "glm4 glm5": PreTokenizer((_words(_DIGITS),), whole_words=True),
        "minicpm5": PreTokenizer((_DIGITS, _words(_NUMBER)), whole_words=True),
        "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 domyn-edge stablelm2 hunyuan solar-open grok-2": PreTokenizer(
            (_words(_DIGIT),)
        ),
        "qwen35": PreTokenizer((_QWEN35,)),
        "seed-coder": PreTokenizer((_words(_DIGIT, signs=_SIGNS),)),
        "ufakzeka": PreTokenizer((_words(_DIGIT).removeprefix(_CONTRACTION + "|"),)),
        "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling": PreTokenizer((_GPT2,)),
        "roberta-bpe jina-v1-en jina-v2-code jina-v2-es jina-v2-de modern-bert": PreTokenizer((_GPT2,)),
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
        "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
        "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), whole_words=True, add_bos=True),
        "tekken-num3": PreTokenizer((_cased_words(_THOUSANDS),), whole_words=True, add_bos=True),
        "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_cased_words(_DIGITS, _CONTRACTION + "?"),)),
        "poro-chat bloom gpt3-finnish": PreTokenizer((_BLOOM,)),
        "viking": PreTokenizer((_BLOOM, _DIGIT)),
        "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
        "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
        "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    }.items()
    for name in names.split()
}
