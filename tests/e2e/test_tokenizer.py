"""Token ids and streamed text, against Hugging Face's tokenizers on the same tokenizer.json."""

import json
import random
import unicodedata
from pathlib import Path

import pytest
from harness import BUILD, ROOT, Process, as_batch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

LONGCAT_PATTERNS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    r"\x20?[\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002\u300A-\u300D\u3010\u3011]+",
    r"[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+",
]
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SAMPLES = [
    "",
    "It's 1984, and THEY'RE sure we'll pay $12,345.67 — aren't we? IT'ſ odd.",
    "  leading, trailing  \n\n\n \t tabs\r\nand\x0b\x0c\x1c\x85\xa0\u180e\u2028\u3000 gaps   ",
    "你好，世界！《红楼梦》是一部“小说”。 【注】ＡＢＣ１２３ mixed中文and English",
    "こんにちは、カタカナ ｶﾞｷﾞ。안녕하세요 \u1112\u1161\u11ab 가\u11a7",
    "Привет, мир! ΟΔΥΣΣΕΥΣ İstanbul Straße ǅ مرحبا ١٢٣ שלום नमस्ते क़ สวัสดี",
    "👩‍👩‍👧‍👦 🇳🇱 👍🏽 ❤️ 1️⃣ ½ Ⅷ x² ﬃ ﷺ Å",
    "e\u0301 a\u0323\u0307 a\u0307\u0323 \u0301lone",
    'def f(x_1):\n\tif x_1 >= 0x1F and not y:\n        return {"a": [1, 2]}  # done\n',
    "nul\0byte \ufeff \ufffd \U0010ffff",
    "<|endoftext|> a<|endoftext|>b <|endoftext| <s></s> <s>>",
    "a <l> b <r>  c  <lr>\n d word sword word_ (word) café cafe\u0301 WORD <raw> <RAW> <r>   <l>",
]


def random_texts(count):
    """Splices of the samples, salted with any character that Unicode 3.2 had."""
    rng = random.Random(1)
    old = [c for c in map(chr, range(0x3400)) if unicodedata.ucd_3_2_0.category(c) != "Cn"]

    def fragment():
        if rng.random() < 0.3:
            return rng.choice(old)
        sample = rng.choice(SAMPLES[1:])
        start = rng.randrange(len(sample))
        return sample[start : start + rng.choice([1, 2, 5, 14])] * rng.choice([1, 1, 1, 3])

    return ["".join(fragment() for _ in range(rng.randrange(12))) for _ in range(count)]


TEXTS = [*SAMPLES, (ROOT / "coordinator/text/detokenizer.c").read_text(), *random_texts(1500)]


def ask(folder, questions):
    return Process([BUILD / "tests/tokenize", folder], as_batch(questions))


def encode(folder, texts):
    questions = [{"bytes": text.encode().decode("latin-1")} for text in texts]
    return [answer["ids"] for answer in ask(folder, questions).succeed().results]


def write(folder, spec):
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder


def assert_same_ids(folder, spec, texts=TEXTS):
    theirs = Tokenizer.from_str(json.dumps(spec))
    for text, ids in zip(texts, encode(write(folder, spec), texts), strict=True):
        assert ids == theirs.encode(text).ids, ascii(text)


def spec_of(tokenizer):
    return json.loads(tokenizer.to_str())


@pytest.fixture(scope="module")
def gpt2():
    name = ("openai-community/gpt2", "tokenizer.json")
    return Path(try_to_load_from_cache(*name) or hf_hub_download(*name)).parent


@pytest.fixture(scope="module")
def unsplit():
    """Its merges cross every kind of boundary, so a split in the wrong place changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer.to_str()


@pytest.fixture
def longcat(unsplit):
    tokenizer = Tokenizer.from_str(unsplit)
    splits = [Split(Regex(pattern), "isolated") for pattern in LONGCAT_PATTERNS]
    tokenizer.pre_tokenizer = Sequence([*splits, tokenizer.pre_tokenizer])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def test_gpt2(gpt2, tmp_path):
    assert encode(gpt2, ["Hello world"]) == [[15496, 995]]
    assert_same_ids(tmp_path, json.loads((gpt2 / "tokenizer.json").read_text()))


@pytest.mark.parametrize("names", ["", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "NFKD Lowercase"])
def test_longcat_patterns_with_each_normalizer(longcat, tmp_path, names):
    longcat.normalizer = normalizers.Sequence([getattr(normalizers, n)() for n in names.split()])
    assert_same_ids(tmp_path, spec_of(longcat))


def test_a_pattern_that_takes_marks_for_letters_as_qwens_does(longcat, tmp_path):
    longcat.normalizer = normalizers.NFC()
    without_marks = encode(write(tmp_path, spec_of(longcat)), ["नमस्ते"])
    split = Split(Regex(QWEN_PATTERN), "isolated")
    longcat.pre_tokenizer = Sequence([split, ByteLevel(add_prefix_space=False, use_regex=False)])
    assert_same_ids(tmp_path, spec_of(longcat))
    assert encode(tmp_path, ["नमस्ते"]) != without_marks


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"]
)
def test_split_behaviors(unsplit, tmp_path, behavior, invert):
    for pattern in (Regex(r"\s|\p{P}"), Regex(r"\d*"), Regex(r"^.|\p{Lu}$"), "."):
        tokenizer = Tokenizer.from_str(unsplit)
        split = Split(pattern, behavior, invert)
        tokenizer.pre_tokenizer = Sequence([split, tokenizer.pre_tokenizer])
        assert_same_ids(tmp_path, spec_of(tokenizer), TEXTS[:200])


@pytest.mark.parametrize("flag", [False, True])
def test_digits_and_prefix_space(longcat, tmp_path, flag):
    longcat.pre_tokenizer = Sequence([Digits(flag), ByteLevel(True, use_regex=flag)])
    assert_same_ids(tmp_path, spec_of(longcat))


def test_added_tokens(longcat, tmp_path):
    longcat.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    longcat.add_tokens(
        [
            AddedToken("<l>", lstrip=True),
            AddedToken("<r>", rstrip=True),
            AddedToken("<lr>", lstrip=True, rstrip=True, normalized=False),
            AddedToken("word", single_word=True),
            AddedToken("CAFÉ", normalized=True),
            AddedToken("<raw>", normalized=False),
            AddedToken("<s>>", normalized=False),
            AddedToken("世界"),
        ]
    )
    assert_same_ids(tmp_path, spec_of(longcat))


def test_merges_spelled_as_strings(longcat, tmp_path):
    spec = spec_of(longcat)
    spec["model"]["merges"] = [f"{left} {right}" for left, right in spec["model"]["merges"]]
    assert_same_ids(tmp_path, spec)


def test_ignore_merges(longcat, tmp_path):
    spec = spec_of(longcat)
    del spec["model"]["merges"][50:]
    merged = encode(write(tmp_path, spec), SAMPLES)
    spec["model"]["ignore_merges"] = True
    assert_same_ids(tmp_path, spec)
    assert encode(tmp_path, SAMPLES) != merged


@pytest.mark.parametrize(("unknown", "fuse"), [(None, False), ("?", False), ("?", True)])
def test_bytes_that_the_vocabulary_lacks(tmp_path, unknown, fuse):
    vocabulary = {token: i for i, token in enumerate(["?", "a", "n", "an"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "n")], unk_token=unknown, fuse_unk=fuse))
    tokenizer.pre_tokenizer = ByteLevel()
    assert_same_ids(tmp_path, spec_of(tokenizer), SAMPLES)


def test_template_adds_bos_but_never_eos(longcat, tmp_path):
    bos, eos = longcat.token_to_id("<s>"), longcat.token_to_id("</s>")
    template = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", bos), ("</s>", eos)])
    longcat.post_processor = processors.Sequence([processors.ByteLevel(), template])
    for text, ids in zip(SAMPLES, encode(write(tmp_path, spec_of(longcat)), SAMPLES), strict=True):
        assert ids[0] == bos
        assert [*ids, eos] == longcat.encode(text).ids


def test_long_runs_take_no_quadratic_time(longcat, tmp_path):
    """At these lengths a quadratic step would need many times the harness's time limit."""
    longcat.normalizer = normalizers.NFC()
    longcat.add_tokens([AddedToken("\t", lstrip=True, rstrip=True)])
    units = ["a", " ", "\n", " \n", "\t", "1", "<", "世", "\u0307\u0323"]
    assert all(encode(write(tmp_path, spec_of(longcat)), [unit * 400_000 for unit in units]))
    assert_same_ids(tmp_path, spec_of(longcat), [unit * 2001 for unit in units if unit != "\t"])


@pytest.mark.parametrize("form", ["NFC", "NFKC"])
def test_a_text_of_many_windows_and_pieces(unsplit, tmp_path, form):
    """Nothing splits these, so each is one word, which is merged and normalised bit by bit."""
    tokenizer, rng = Tokenizer.from_str(unsplit), random.Random(5)
    tokenizer.normalizer = getattr(normalizers, form)()
    joining = "e\u0301\u0323\u1112\u1161\u11ab\u314f\uff76\uff9e\u09c7\u09be"
    texts = ["".join(TEXTS[:400]), " " * 50_001, "".join(rng.choices(joining, k=150_000))]
    texts += ["a" * size for size in (16_383, 16_384, 16_385)]
    assert_same_ids(tmp_path, spec_of(tokenizer), texts)


def test_a_pattern_that_backtracks_without_end_is_stopped(longcat, tmp_path):
    split = Split(Regex(r"(?:a|aa)+(?:b|c)|."), "isolated")
    longcat.pre_tokenizer = Sequence([split, ByteLevel()])
    [answer] = ask(write(tmp_path, spec_of(longcat)), [{"bytes": "a" * 38}]).succeed().results
    assert answer["error"] == "the text cannot be split: match limit exceeded"


@pytest.mark.parametrize(
    "bad", ["\xff", "\xe4\xb8", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"]
)
def test_text_that_is_not_utf8_is_refused(longcat, tmp_path, bad):
    answers = ask(write(tmp_path, spec_of(longcat)), [{"bytes": "ab" + bad}]).succeed().results
    assert answers == [{"error": "prompt is not valid UTF-8 at byte 2"}]


def split_on(pattern, behavior="Isolated"):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("model.type", "Unigram", '"Unigram" is not supported'),
        ("model.byte_fallback", True, "byte_fallback"),
        ("model.dropout", 0.1, "dropout"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("model.merges", [["a", "b", "c"]], "merges[0] is not a pair"),
        ("model.merges", ["a no-such"], "merges[0] needs a token"),
        ("model.vocab.extra", -1, '"extra" has no valid id'),
        ("model.vocab.extra", 2**40, '"extra" has no valid id'),
        ("model", 7, "no BPE model"),
        ("normalizer", {"type": "Precompiled"}, '"Precompiled" is not supported'),
        ("pre_tokenizer", {"type": "Metaspace"}, '"Metaspace" is not supported'),
        ("pre_tokenizer", None, "must end with ByteLevel"),
        ("pre_tokenizer", split_on("("), "a split pattern is invalid"),
        ("pre_tokenizer", split_on(r"\w+"), r'"\w" is not supported'),
        ("pre_tokenizer", split_on(r"\d{1,3}+"), '"{1,3}+" is not supported'),
        ("pre_tokenizer", split_on(r"[a-z&&b]"), '"&&" is not supported'),
        ("pre_tokenizer", split_on("a", "Shuffled"), '"Shuffled" is not supported'),
        ("post_processor", {"type": "BertProcessing"}, '"BertProcessing" is not supported'),
        ("decoder", {"type": "WordPiece"}, '"WordPiece" is not supported'),
        ("added_tokens", [{"id": 5, "content": ""}], "added_tokens[0]"),
    ],
)
def test_unsupported_and_damaged_parts_are_named(longcat, tmp_path, path, value, message):
    spec = part = spec_of(longcat)
    *parents, key = path.split(".")
    for parent in parents:
        part = part[parent]
    part[key] = value
    done = ask(write(tmp_path, spec), []).wait()
    assert done.returncode == 2
    assert "tokenizer.json: " in done.stderr and message in done.stderr


def test_a_truncated_file_is_refused(longcat, tmp_path):
    (tmp_path / "tokenizer.json").write_text(longcat.to_str()[:5000])
    done = ask(tmp_path, []).wait()
    assert done.returncode == 2 and "tokenizer.json is not JSON" in done.stderr


@pytest.fixture(scope="module")
def gpt2_theirs(gpt2):
    return Tokenizer.from_file(str(gpt2 / "tokenizer.json"))


def test_a_stop_string_is_held_back(gpt2, gpt2_theirs):
    def case(tokens, *stop):
        return {"ids": [gpt2_theirs.token_to_id(token) for token in tokens.split()], "stop": stop}

    cases = [
        case("ABC DE F GH IJ K", "DEFGHIJ"),
        case("ABC DE F GH X", "DEFGHIJ"),
        case("ABC DE F", "DEFGHIJ"),
        case("a a a b c", "aab"),
        case("ABC", "", "BC", "C"),
    ]
    assert ask(gpt2, cases).succeed().results == [
        {"pieces": ["ABC", "", "", "", "", "", ""], "stopped": True},
        {"pieces": ["ABC", "", "", "", "DEFGHX", ""], "stopped": False},
        {"pieces": ["ABC", "", "", "DEF"], "stopped": False},
        {"pieces": ["", "", "a", "", "", ""], "stopped": True},
        {"pieces": ["A", ""], "stopped": True},
    ]


def test_a_character_waits_for_its_last_byte(gpt2, gpt2_theirs):
    ids = gpt2_theirs.encode("🦜Ж").ids
    [answer] = ask(gpt2, [{"ids": ids}]).succeed().results
    assert answer["pieces"] == ["", "", "🦜", "", "Ж", ""]


def test_streamed_text_equals_decoded_text(gpt2, gpt2_theirs):
    """Ids below 256 are single bytes, so most of these are invalid UTF-8."""
    rng = random.Random(2)
    cases = [encoding.ids for encoding in gpt2_theirs.encode_batch(TEXTS)]
    for top in (256, 50300) * 1000:
        cases.append([rng.choice([rng.randrange(top)] * 9 + [50256]) for _ in range(20)])
    answers = ask(gpt2, [{"ids": ids} for ids in cases]).succeed().results
    for ids, answer in zip(cases, answers, strict=True):
        assert "".join(answer["pieces"]) == gpt2_theirs.decode(ids)


def test_text_ends_before_the_first_stop_string_to_be_completed(gpt2, gpt2_theirs):
    rng = random.Random(3)

    def text(most):
        return "".join(rng.choices("aab🦜", k=rng.randint(1, most)))

    cases = [(text(30), [text(8) for _ in range(3)]) for _ in range(1000)]
    questions = [{"ids": gpt2_theirs.encode(whole).ids, "stop": stop} for whole, stop in cases]
    for (whole, stop), answer in zip(cases, ask(gpt2, questions).succeed().results, strict=True):
        matches = [(whole.find(s) + len(s), whole.find(s)) for s in stop if s in whole]
        assert "".join(answer["pieces"]) == (whole[: min(matches)[1]] if matches else whole)
        assert answer["stopped"] == bool(matches)


def test_ids_without_a_token_add_no_text(gpt2, tmp_path):
    question = {"ids": [-1, 50257, 2**31 - 1, 64]}
    assert ask(gpt2, [question]).succeed().results[0]["pieces"] == ["", "", "", "a", ""]
    assert ask(tmp_path, [question]).succeed().results[0]["pieces"] == [""] * 5


def test_an_id_without_a_token_breaks_no_character_or_stop_string(gpt2, gpt2_theirs):
    ids = [each for token in gpt2_theirs.encode("🦜 a b c").ids for each in (token, 50300)]
    [answer] = ask(gpt2, [{"ids": ids, "stop": [" b c"]}]).succeed().results
    assert ("".join(answer["pieces"]), answer["stopped"]) == ("🦜 a", True)
