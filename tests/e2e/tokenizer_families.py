"""Small tokenizers with the stages of each family's real tokenizer.json, and text to try."""

import json
import random
import struct

from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import decoders as decode
from tokenizers import normalizers as normalize
from tokenizers import pre_tokenizers as split
from tokenizers import processors as process

PROSE = [
    "The ferry's late again; we'll wait, but I'D RATHER WALK. They've said it's 12,345.678 km!",
    "Le bac est encore en retard\u00a0: l'été, ça arrive à tout le monde, même à Noël.",
    "Die Fähre hat schon wieder Verspätung, größere Schiffe müssen draußen warten.",
    "Паром опять опаздывает, а мы ждём его с 7:30 утра.",
    "Το πλοίο άργησε πάλι, και περιμένουμε στο λιμάνι.",
    "渡轮又晚点了，我们在码头等了４５分钟。フェリーはまた遅れています。",
    "배가 또 늦어서 우리는 항구에서 기다립니다. \u1112\u1161\u11ab\u1100\u1173\u11af 가\u11a7",
    "تأخرت العبّارة مرة أخرى ٣٠ دقيقة. המעבורת שוב מאחרת.",
    "नौका फिर से देर से आई, हम १२ बजे से खड़े हैं। เรือข้ามฟากมาสายอีกแล้ว",
    "Chuyến phà lại trễ: pha\u0300 tre\u0302\u0303, a\u0301\u0323, \u212b \u0f73\u0f73 ½ Ⅷ x²",
    "👩‍👩‍👧 🇳🇴 👍🏽 ❤️ ⛴ \ufffd \ufeff \U0010ffff it'ſ",
    "  two spaces,\ttab \t \r\n\r\n\n   indented/\n/ \u180e \u180e\u3000\u2028x\x85 \x1c\x0b end  ",
    "camelCaseHTTPServer ǅemal snake_case 0x1F 1234567890 https://example.com/a/b?c=d#e",
]
CODE = [
    "def next_ferry(times: list[int], now=0):\n    '''Minutes to wait.'''\n"
    "    for t in sorted(times):\n        if t >= now:  # 24h\n            return t - now\n\n\n",
    '#include <stdio.h>\r\n\r\nint main(void) {\r\n\tprintf("%d\\n", 1 << 20); /* ok */\r\n}\r\n',
    '{"name": "get_tide", "arguments": {"port": "Bergen", "at": [6.25, -1e-3, null]}}',
    "<ul class='piers'>\n  <li><a href=\"/north?x=1&amp;y=2\">North</a></li>\n</ul>",
    "SELECT pier, COUNT(*) FROM trips WHERE late_by > 10 GROUP BY 1; -- $HOME/*.log | wc -l",
]

CONTROL = ["<unk>", "<s>", "</s>", "<|turn|>", "<|turn|>end"]
# Every option of an added token, and spellings that begin alike or that NFC changes.
ADDED = [
    AddedToken("<think>", normalized=False),
    AddedToken("</think>", normalized=True),
    AddedToken("<|left|>", lstrip=True, special=True),
    AddedToken("<|right|>", rstrip=True, special=True),
    AddedToken("<|after|>", normalized=True, special=True),
    AddedToken("[both]", lstrip=True, rstrip=True),
    AddedToken("quay", single_word=True, normalized=False),
    AddedToken("e\u0301te\u0301 là", normalized=True),
]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_3 = CONTRACTIONS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES
QWEN = CONTRACTIONS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES
)
O200K = (
    TEKKEN.replace("}]+|", "}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|")
    .replace("}]*|", "}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|")
    .replace(r"|\p{N}|", r"|\p{N}{1,3}|")
)
QWEN_3_5 = QWEN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")

DEEPSEEK_3 = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
    "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]


def template(single):
    return process.TemplateProcessing(single, special_tokens=[("<s>", 1), ("</s>", 2)])


def by_pattern(pattern, behavior="isolated", invert=False):
    spell = split.ByteLevel(add_prefix_space=False, use_regex=False)
    return split.Sequence([split.Split(Regex(pattern), behavior, invert), spell])


def by_patterns(*patterns):
    steps = [split.Split(Regex(pattern), "isolated") for pattern in patterns]
    return split.Sequence([*steps, split.ByteLevel(add_prefix_space=False, use_regex=False)])


def by_digits(individual):
    return split.Sequence([split.Digits(individual), split.ByteLevel(add_prefix_space=False)])


def byte_level(pre_tokenizer, **rest):
    return {"pre_tokenizer": pre_tokenizer, "decoder": decode.ByteLevel(), **rest}


def sentence_piece(**rest):
    steps = [decode.Replace("▁", " "), decode.ByteFallback(), decode.Fuse(), decode.Strip(" ", 1)]
    return {
        "model": {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
        "post_processor": template("<s> $A"),
        "decoder": decode.Sequence(steps),
        **rest,
    }


FAMILIES = {
    "gpt2": byte_level(split.ByteLevel(add_prefix_space=False), post_processor=process.ByteLevel()),
    "llama2": sentence_piece(
        normalizer=normalize.Sequence([normalize.Prepend("▁"), normalize.Replace(" ", "▁")])
    ),
    "llama3": byte_level(
        by_pattern(LLAMA_3),
        model={"ignore_merges": True},
        post_processor=process.Sequence([process.ByteLevel(), template("<s> $A")]),
    ),
    "mistral": sentence_piece(pre_tokenizer=split.Metaspace(prepend_scheme="first", split=False)),
    "tekken": byte_level(
        by_pattern(TEKKEN), model={"ignore_merges": True}, post_processor=template("<s> $A")
    ),
    "qwen": byte_level(
        by_pattern(QWEN),
        normalizer=normalize.NFC(),
        model={"continuing_subword_prefix": "", "end_of_word_suffix": ""},
        post_processor=process.ByteLevel(),
    ),
    "granite3": byte_level(by_digits(True)),
    "granite4": byte_level(by_pattern(LLAMA_3, "removed", invert=True)),
    "falcon3": byte_level(
        split.Sequence(
            [
                split.Punctuation("contiguous"),
                split.ByteLevel(add_prefix_space=False),
                split.Digits(individual_digits=True),
            ]
        )
    ),
    "deepseek3": byte_level(by_patterns(*DEEPSEEK_3)),
    "gemma": sentence_piece(
        normalizer=normalize.Replace(" ", "▁"),
        pre_tokenizer=split.Split(" ", "merged_with_previous"),
        decoder=decode.Sequence([decode.Replace("▁", " "), decode.ByteFallback(), decode.Fuse()]),
    ),
    "gpt_oss": byte_level(by_pattern(O200K), model={"ignore_merges": True}),
    "qwen3.5": byte_level(by_pattern(QWEN_3_5), normalizer=normalize.NFC()),
    # The options that no family above sets.
    "punctuation": byte_level(split.Sequence([split.Punctuation(), split.ByteLevel()])),
    "prefix_space": byte_level(split.ByteLevel(), post_processor=template("<s> $A </s>")),
    "whole_numbers": byte_level(by_digits(False)),
    "gaps_removed": byte_level(by_pattern(r"\p{L}+|^\d|\s+$", "removed", invert=True)),
    "unknown": sentence_piece(
        pre_tokenizer=split.Metaspace(), model={"unk_token": "<unk>"}, decoder=decode.Metaspace()
    ),
    "fused_unknown": sentence_piece(
        pre_tokenizer=split.Metaspace(prepend_scheme="never"),
        model={"unk_token": "<unk>", "fuse_unk": True},
        decoder=decode.Metaspace(prepend_scheme="never"),
    ),
}


def train(family):
    """Returns the contents of a tokenizer.json."""
    stages = dict(FAMILIES[family])
    options = stages.pop("model", {})
    tokenizer = Tokenizer(models.BPE())
    for stage, value in stages.items():
        setattr(tokenizer, stage, value)
    spells_bytes = isinstance(stages["decoder"], decode.ByteLevel)
    trainer = trainers.BpeTrainer(
        vocab_size=1200,
        special_tokens=CONTROL,
        initial_alphabet=split.ByteLevel.alphabet() if spells_bytes else [],
        max_token_length=12,
        show_progress=False,
    )
    runs = [character * 16 for character in "a \n\u0301😀"]
    tokenizer.train_from_iterator(PROSE * 3 + CODE + runs * 9, trainer)

    description = json.loads(tokenizer.to_str())
    model = description["model"]
    model.update(options)
    if model["byte_fallback"]:
        size = len(model["vocab"])
        model["vocab"].update({f"<0x{byte:02X}>": size + byte for byte in range(256)})
    if model["ignore_merges"]:
        # Leaves whole words that only the look-up can find.
        del model["merges"][-200:]
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_tokens(ADDED)
    return json.loads(tokenizer.to_str())


def charsmap(rules):
    """SentencePiece's table of replacements: a double array that gives each node 256 units."""
    rules = {key.encode(): value.encode() + b"\0" for key, value in rules.items()}
    prefixes = sorted({key[:length] for key in rules for length in range(len(key) + 1)})
    bases = {prefix: 256 * (number + 1) for number, prefix in enumerate(prefixes)}
    units, replacements = [0] * 256 * (len(prefixes) + 1), b""
    for prefix, base in bases.items():
        label = prefix[-1] if prefix else 0
        place = bases[prefix[:-1]] ^ label if prefix else 0
        units[place] = (place ^ base) << 10 | (prefix in rules) << 8 | label
        if prefix in rules:
            units[base] = 1 << 31 | len(replacements)
            replacements += rules[prefix]
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + replacements


PRECOMPILED = normalize.Precompiled(
    charsmap({"\n": " ", "\r": " ", "\x1c": "", "½": "1⁄2", "e\u0301": "é", "４": "4"})
)


def word_piece(**options):
    return {
        "normalizer": normalize.BertNormalizer(**options),
        "pre_tokenizer": split.BertPreTokenizer(),
        "post_processor": process.BertProcessing(("</s>", 2), ("<s>", 1)),
        "decoder": decode.WordPiece(cleanup=not options),
    }


def unigram(*normalizers, **rest):
    return {
        "normalizer": normalize.Sequence([PRECOMPILED, *normalizers]),
        "pre_tokenizer": split.Metaspace(),
        "post_processor": process.RobertaProcessing(("</s>", 2), ("<s>", 1)),
        "decoder": decode.Metaspace(),
        **rest,
    }


ENCODER_FAMILIES = {
    "bert": word_piece(),
    "bert_cased": word_piece(lowercase=False),
    "bert_accented": word_piece(strip_accents=False, clean_text=False, handle_chinese_chars=False),
    "xlm_roberta": unigram(
        pre_tokenizer=split.Sequence([split.WhitespaceSplit(), split.Metaspace()])
    ),
    "bge_m3": unigram(normalize.Replace(Regex(" {2,}"), " ")),
    "bge_reranker": unigram(normalize.Strip(left=False), normalize.Replace(Regex(" {2,}"), "▁")),
    "stripped": unigram(
        normalize.Strip(),
        post_processor=process.TemplateProcessing(
            "$A </s>", "$B <s> <s>:1 $A:1", special_tokens=[("<s>", 1), ("</s>", 2)]
        ),
    ),
}


def train_encoder(family, size=1200):
    """Returns the contents of a tokenizer.json, with at most about `size` tokens."""
    stages = ENCODER_FAMILIES[family]
    options = {"vocab_size": 1200, "special_tokens": CONTROL, "show_progress": False}
    if isinstance(stages["decoder"], decode.WordPiece):
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        trainer = trainers.WordPieceTrainer(**options)
    else:
        tokenizer = Tokenizer(models.Unigram())
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    for stage, value in stages.items():
        setattr(tokenizer, stage, value)
    tokenizer.train_from_iterator(PROSE * 3 + CODE + ["a" * 16] * 9, trainer)
    description = json.loads(tokenizer.to_str())
    model = description["model"]
    if isinstance(model["vocab"], list):
        # Scores that add up exactly give ties, and the same ones on both sides.
        model["vocab"] = [[token, round(score * 4) / 4] for token, score in model["vocab"][:size]]
    else:
        model["vocab"] = {token: id for token, id in model["vocab"].items() if id < size}
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_tokens(ADDED)
    return json.loads(tokenizer.to_str())


def random_texts(count, seed):
    """Words, added tokens, white space, combining marks and characters from many scripts."""
    generator = random.Random(seed)
    words = " ".join(PROSE).split(" ")
    spellings = CONTROL + [token.content for token in ADDED] + ["<|im_end|>", "<|", "▁", "'S"]
    # These blocks were complete before the oldest Unicode version that either side uses.
    blocks = [(0, 0x7F), (0x80, 0x36F), (0x300, 0x36F), (0x400, 0x4FF), (0x1100, 0x11FF)]
    blocks += [(0x1E00, 0x206F), (0x3040, 0x30FF), (0xAC00, 0xAC40), (0x1F600, 0x1F64F)]
    makers = [
        lambda: generator.choice(words),
        lambda: generator.choice(spellings),
        lambda: generator.choice("   \n\r\t\u00a0\u180e\u3000") * generator.randint(1, 3),
        lambda: str(generator.randrange(100_000)),
        lambda: "".join(chr(generator.randint(*b)) for b in [generator.choice(blocks)] * 3),
    ]
    return [
        "".join(generator.choice(makers)() for _ in range(generator.randint(1, 12)))
        for _ in range(count)
    ]
