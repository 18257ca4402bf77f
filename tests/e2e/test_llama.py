"""The Llama family on the CPU. test_goldens.py holds its fixtures to transformers."""

import pytest
from harness import FIXTURES, gramline, grid, run_batch
from tensor_files import edited_copy, read_raw

TINY = FIXTURES / "llama-tiny"
REQUESTS = [
    {"prompt_ids": [7 * i % 256 for i in range(length)], "max_tokens": 9, "ignore_eos": True}
    | {"seed": length, "logprobs": 2}
    for length in (1, 31, 33, 70, 150)
]


def bits(model, *flags):
    return [{**result, "usage": None} for result in run_batch(model, REQUESTS, *flags)]


def test_same_bits_on_any_grid_and_chunking():
    expected = bits(TINY, *grid(1, 1), "--threads", 1, "--no-prefix-cache")
    assert [len(result["logprobs"]) for result in expected] == [9] * len(REQUESTS)
    assert bits(TINY, *grid(1, 1), "--threads", 3, "--max-batch-tokens", 7) == expected
    assert bits(TINY, *grid(2, 2), "--kv-tokens", 192) == expected


def test_a_stored_head_is_used_even_if_tied(tmp_path):
    dtype, shape, words = read_raw(TINY)["model.embed_tokens.weight"]
    tied = bits(TINY, *grid(1, 1))
    same = edited_copy(TINY, tmp_path / "same", {"lm_head.weight": (dtype, shape, words)})
    assert bits(same, *grid(1, 1)) == tied
    turned = (dtype, shape, words[2:] + words[:2])
    other = edited_copy(TINY, tmp_path / "other", {"lm_head.weight": turned})
    assert bits(other, *grid(1, 1)) != tied


def test_a_checkpoint_as_llama_2_was_published(tmp_path):
    """It names no rope_theta, and stores each layer's frequencies."""
    stated = edited_copy(TINY, tmp_path / "new", rope_parameters={"rope_theta": 10000})
    stored = {"model.layers.1.self_attn.rotary_emb.inv_freq": ("F32", [32], bytes(128))}
    old = edited_copy(TINY, tmp_path / "old", stored, rope_parameters=None, rope_scaling=None)
    assert bits(old, *grid(1, 1)) == bits(stated, *grid(1, 1)) != bits(TINY, *grid(1, 1))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
        ({"mlp_bias": True}, "gate_proj.bias is missing"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_key_value_heads": 3}, "must divide the 4 attention heads"),
        ({"head_dim": 63}, "head_dim is 63"),
        ({"head_dim": None}, "q_proj.weight has shape [256, 64], but the config needs [64, 64]"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type longrope"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_refusals_name_the_cause(tmp_path, settings, cause):
    done = gramline("run", edited_copy(TINY, tmp_path, **settings), "--input", "-", *grid(1, 1))
    assert done.returncode == 2
    assert cause in done.stderr
