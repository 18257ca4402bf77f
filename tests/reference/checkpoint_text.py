"""Write what transformers makes of a checkpoint's tokenizer files and generation configs.

    python checkpoint_text.py

It rewrites tokenizers.jsonl and generation.jsonl in ../fixtures/text.
Needs transformers 5.17 or later.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"

TEXT = "It's 1984 , cafe\u0301<x> <y>  <u><a><e><longcat_pad><longcat_s><|endoftext|> the end ."
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
DECODER = {"9000": {"content": "<x>"}, "8000": {"content": "<y>", "special": True, "rstrip": True}}
STRIPS = {"__type": "AddedToken", "content": "<u>", "lstrip": True}
CUT = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
PAD = {"strategy": {"Fixed": 90}, "direction": "Left", "pad_to_multiple_of": None, "pad_id": 3}
# Each has tokenizer_config.json, other files, and changes to the demo's tokenizer.json. With None
# for those, its vocabulary is in vocab.json and merges.txt.
TOKENIZERS: dict[str, tuple[dict[str, Any], dict[str, Any], dict[str, Any] | None]] = {
    "added_tokens_decoder": (
        GENERIC | {"added_tokens_decoder": DECODER, "eos_token": "<x>"},
        {},
        {},
    ),
    "named tokens": (
        GENERIC
        | {"image_token": "<x>", "unk_token": STRIPS, "eos_token": "<e>"}
        | {"additional_special_tokens": ["<a>"]},
        {},
        {},
    ),
    "older files": (
        GENERIC,
        {
            "special_tokens_map.json": {"eos_token": {"content": "<e>"}},
            "added_tokens.json": {"<y>": 2049, "<x>": 2048},
        },
        {},
    ),
    "split_special_tokens": (
        GENERIC | {"split_special_tokens": True, "added_tokens_decoder": DECODER},
        {},
        {},
    ),
    "keys without effect": (
        GENERIC
        | {"add_bos_token": False, "add_prefix_space": True}
        | {"clean_up_tokenization_spaces": True, "model_max_length": 4},
        {},
        {"truncation": CUT, "padding": PAD | {"pad_type_id": 0, "pad_token": "<longcat_pad>"}},
    ),
    "add_prefix_space": (
        {"tokenizer_class": "Qwen2TokenizerFast", "add_prefix_space": True},
        {},
        {},
    ),
    "GPT-2's files": (
        {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "add_prefix_space": True}
        | {"bos_token": "<longcat_s>"},
        {},
        None,
    ),
    "Qwen's files": (
        {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": DECODER},
        {},
        None,
    ),
}

PROMPT, LENGTH = [5, 9, 2, 77], 10


def describe_tokenizer(files: dict[str, Any], changes: dict[str, Any] | None) -> dict[str, Any]:
    spec = json.loads((ROOT / "launch/demo/model/tokenizer.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        if changes is None:
            merges = "".join(f"{left} {right}\n" for left, right in spec["model"]["merges"])
            Path(folder, "merges.txt").write_text("#version: 0.2\n" + merges)
        own = (
            {"vocab.json": spec["model"]["vocab"]}
            if changes is None
            else {"tokenizer.json": spec | changes}
        )
        for name, content in (files | own).items():
            Path(folder, name).write_text(json.dumps(content))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXT)["input_ids"]
    decoded = tokenizer.decode(ids, skip_special_tokens=True)
    return {"text": TEXT, "ids": ids, "decoded": decoded, "eos": tokenizer.eos_token_id}


def generate(name: str, keys: dict[str, Any]) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(FIXTURES / "llama-tiny", folder, dirs_exist_ok=True)
        path = Path(folder, name)
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return list(model.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist())


def generation_cases() -> list[tuple[str, dict[str, Any]]]:
    """The keys aim at tokens that the model would pick without them."""
    file, greedy = "generation_config.json", {"do_sample": False, "max_new_tokens": LENGTH}
    free = generate(file, greedy)
    ends = greedy | {"eos_token_id": free[2]}
    return [
        (
            file,
            greedy | {"num_beams": 1, "length_penalty": 2, "typical_p": 0.5, "use_cache": False},
        ),
        (file, ends | {"min_new_tokens": 2}),
        (file, ends | {"min_new_tokens": 3}),
        (file, ends | {"min_length": len(PROMPT) + 2}),
        (file, ends | {"min_length": len(PROMPT) + 3}),
        (file, ends | {"min_length": 99, "min_new_tokens": 0}),
        (file, {"do_sample": False, "max_length": len(PROMPT) + 5}),
        (file, greedy | {"suppress_tokens": [free[1], 100000]}),
        (file, greedy | {"begin_suppress_tokens": [free[1]]}),
        (file, greedy | {"begin_suppress_tokens": free[:2]}),
        (file, ends | {"bad_words_ids": [[free[2]]]}),
        (file, greedy | {"bad_words_ids": [[free[2]]]}),
        (
            file,
            greedy | {"sequence_bias": [[[7], 4.0], [[free[0]], -9.0]], "repetition_penalty": 1.5},
        ),
        ("config.json", greedy | {"suppress_tokens": [free[1]]}),
    ]


def main() -> None:
    (FIXTURES / "text").mkdir(exist_ok=True)
    with (FIXTURES / "text/tokenizers.jsonl").open("w") as out:
        for name, (config, others, changes) in TOKENIZERS.items():
            files = {"tokenizer_config.json": config, **others}
            case: dict[str, Any] = {"name": name, "files": files, "changes": changes}
            print(json.dumps(case | describe_tokenizer(files, changes)), file=out)
    with (FIXTURES / "text/generation.jsonl").open("w") as out:
        for file, keys in generation_cases():
            case = {"file": file, "keys": keys, "prompt_ids": PROMPT}
            print(json.dumps(case | {"token_ids": generate(file, keys)}), file=out)


if __name__ == "__main__":
    main()
