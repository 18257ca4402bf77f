"""A random Qwen4-Exp checkpoint in each of its layouts. qwen4_exp.py adds the goldens."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fp8
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import Qwen4ExpForCausalLM

PREFIX = "model.language_model."

DEFAULT_HASH_SEED = 1234
HASH_SEED_STEP = 10007  # From one PLE layer to the next.

Json = dict[str, Any]


@dataclass(frozen=True)
class Sizes:
    """The model's dimensions. Each field is also a command-line option."""

    vocab: int = 512
    eos: int = 500
    hidden: int = 64
    layers: int = 6
    attention_interval: int = 3
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    rope_theta: int = 10_000
    indexer_heads: int = 4
    indexer_dim: int = 32
    indexer_budget: int = 16
    delta_key_heads: int = 2
    delta_value_heads: int = 6
    delta_dim: int = 16
    experts: int = 16
    top_k: int = 4
    expert_width: int = 32
    shared_width: int = 48
    hc_rank: int = 16
    ple_layer: int = 2
    heads_per_ngram: int = 6
    table_width: int = 16
    table_base: int = 150
    table_shards: int = 16
    # From here on the defaults are the release's.
    streams: int = 4
    ngram_size: int = 3
    conv_taps: int = 4
    ple_taps: int = 4
    block_tokens: int = 4
    rotary_percent: int = 25
    table_multiple: int = 128
    hash_seed: int = DEFAULT_HASH_SEED
    delta_value_dim: int = 0  # 0 is delta_dim.
    second_ple_layer: int = 0  # 0 is none.
    silu_gate: int = 0
    norm_topk_prob: int = 1
    tied: int = 0

    @property
    def value_dim(self) -> int:
        return self.delta_value_dim or self.delta_dim

    @property
    def ple_layers(self) -> list[int]:
        return sorted({self.ple_layer, self.second_ple_layer} - {0})

    @property
    def hash_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    def is_attention(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval == 0


def build_config(s: Sizes) -> Json:
    """Return config.json. Like the release, it omits a default `seed` and `norm_topk_prob`."""
    pairs = s.head_dim * s.rotary_percent // 200
    text: Json = {
        "attention_bias": False,
        "bos_token_id": s.eos,
        "dtype": "bfloat16",
        "eos_token_id": s.eos,
        "full_attention_interval": s.attention_interval,
        "hc_count": s.streams,
        "hc_lowrank": s.hc_rank,
        "head_dim": s.head_dim,
        "heads_per_ngram": s.heads_per_ngram,
        "hidden_act": "silu",
        "hidden_size": s.hidden,
        "indexer_budget": s.indexer_budget,
        "indexer_compress_ratio": s.block_tokens,
        "indexer_head_dim": s.indexer_dim,
        "indexer_kv_heads": 1,
        "indexer_n_heads": s.indexer_heads,
        "layer_types": [
            "full_attention" if s.is_attention(i) else "linear_attention" for i in range(s.layers)
        ],
        "linear_conv_kernel_dim": s.conv_taps,
        "linear_key_head_dim": s.delta_dim,
        "linear_num_key_heads": s.delta_key_heads,
        "linear_num_value_heads": s.delta_value_heads,
        "linear_value_head_dim": s.value_dim,
        "make_ngram_vocab_size_divisible_by": s.table_multiple,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 4096,
        "model_type": "qwen4_exp_text",
        "moe_intermediate_size": s.expert_width,
        "ngram_size": s.ngram_size,
        "ngram_vocab_size_base": s.table_base,
        "num_attention_heads": s.heads,
        "num_experts": s.experts,
        "num_experts_per_tok": s.top_k,
        "num_hidden_layers": s.layers,
        "num_key_value_heads": s.kv_heads,
        "output_gate_type": None if s.silu_gate else "sigmoid",
        "pad_token_id": None,
        "partial_rotary_factor": s.rotary_percent / 100,
        "ple_conv_kernel_size": s.ple_taps,
        "ple_embed_dim": s.hash_heads * s.table_width,
        "ple_layer_ids": s.ple_layers,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [(pairs + 2 - axis) // 3 for axis in range(3)],
            "partial_rotary_factor": s.rotary_percent / 100,
            "rope_theta": s.rope_theta,
            "rope_type": "default",
        },
        "shared_expert_intermediate_size": s.shared_width,
        "split_ngram_parts": s.table_shards,
        "tie_word_embeddings": bool(s.tied),
        "use_cache": True,
        "vocab_size": s.vocab,
    }
    if s.hash_seed != DEFAULT_HASH_SEED:
        text["seed"] = s.hash_seed
    if not s.norm_topk_prob:
        text["norm_topk_prob"] = False
    return {
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "language_model_only": False,
        "model_type": "qwen4_exp",
        "text_config": text,
        "tie_word_embeddings": bool(s.tied),
        "vision_config": {"depth": 1, "hidden_size": 16, "out_hidden_size": s.hidden},
    }


def hash_multipliers(s: Sizes, table: int) -> list[int]:
    """Return one PLE layer's odd multipliers, one per n-gram position."""
    wrap = 2**64
    bound = (2**63 - 1) // s.vocab // 2
    seed = s.hash_seed + table * HASH_SEED_STEP
    result = []
    for position in range(s.ngram_size):
        z = (seed + (position + 2) * 0x9E3779B97F4A7C15) % wrap
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            z = (z ^ z >> shift) * factor % wrap
        result.append((z ^ z >> 31) % bound * 2 + 1)
    return result


def primes_from(start: int) -> Iterator[int]:
    for n in itertools.count(max(start, 2)):
        if all(n % d for d in range(2, math.isqrt(n) + 1)):
            yield n


class Checkpoint:
    """Random tensors under their release names, scaled so that every part matters."""

    def __init__(self, s: Sizes, seed: int) -> None:
        self.sizes = s
        self.tensors: dict[str, Tensor] = {}
        self._rng = torch.Generator().manual_seed(seed)
        self._normal(PREFIX + "embed_tokens.weight", (s.vocab, s.hidden), 1.0)
        for i in range(s.layers):
            layer = f"{PREFIX}layers.{i}."
            if i + 1 in s.ple_layers:
                self._ple(layer + "ple.", s.ple_layers.index(i + 1))
            self._hyper_connection(layer + "attn_hyper_connection.", injects=True)
            if s.is_attention(i):
                self._attention(layer + "self_attn.")
            else:
                self._delta_net(layer + "linear_attn.")
            self._hyper_connection(layer + "mlp_hyper_connection.", injects=True)
            self._moe(layer + "mlp.")
        self._hyper_connection(PREFIX + "hyper_connection_mixer.", injects=False)
        if not s.tied:
            self._matrix("lm_head", s.vocab, s.hidden, gain=6.0)
        # A text engine skips these two.
        self._matrix("mtp.fc_hidden", s.hidden, s.hidden)
        self._matrix("model.visual.pos_embed", 16, 16)

    def _normal(self, name: str, shape: tuple[int, ...], std: float, mean: float = 0.0) -> None:
        values = torch.randn(shape, generator=self._rng) * std + mean
        self.tensors[name] = values.to(torch.bfloat16)

    def _matrix(self, name: str, rows: int, columns: int, gain: float = 1.0) -> None:
        self._normal(name + ".weight", (rows, columns), gain / math.sqrt(columns))

    def _norm(self, name: str, width: int, mean: float = 0.0) -> None:
        self._normal(name + ".weight", (width,), 0.25, mean)

    def _hyper_connection(self, at: str, injects: bool) -> None:
        s = self.sizes
        wide, rank = s.streams * s.hidden, s.hc_rank
        self._norm(at + "hc_norm", wide)
        self._matrix(at + "input_mix_weight_down", rank, wide, gain=s.streams)
        self._matrix(at + "input_mix_weight_up", wide, rank, gain=1.5)
        if injects:
            self._matrix(at + "block_inject_weight", s.streams, wide, gain=s.streams)

    def _ple(self, at: str, table: int) -> None:
        s = self.sizes
        wide, embed = s.streams * s.hidden, s.hash_heads * s.table_width
        self._matrix(at + "key_proj", wide, embed)
        self._matrix(at + "value_proj", s.hidden, embed)
        for norm in ("norm_key", "norm_query", "norm_conv"):
            self._norm(at + norm, wide)
        self._normal(at + "conv1d.weight", (wide, 1, s.ple_taps), 0.35)

        at += "ple_embedding."
        first = table * s.hash_heads
        primes = list(itertools.islice(primes_from(s.table_base), first, first + s.hash_heads))
        *offsets, used = itertools.accumulate(primes, initial=0)
        for name, values in (
            ("layer_multipliers", hash_multipliers(s, table)),
            ("ngram_heads_vocab_sizes", primes),
            ("ngram_heads_offsets", offsets),
        ):
            self.tensors[at + name] = torch.tensor(values, dtype=torch.int64)
        rows = used + -used % s.table_multiple
        for shard, chunk in enumerate(torch.arange(rows).chunk(s.table_shards)):
            shape = (len(chunk), s.table_width)
            self._normal(f"{at}ngram_embedding.shard_{shard}.weight", shape, 1.0)

    def _delta_net(self, at: str) -> None:
        s = self.sizes
        heads = s.delta_value_heads
        values = heads * s.value_dim
        channels = 2 * s.delta_key_heads * s.delta_dim + values
        self._matrix(at + "in_proj_qkv", channels, s.hidden, gain=2.0)
        self._matrix(at + "in_proj_z", values, s.hidden, gain=2.0)
        self._matrix(at + "in_proj_a", heads, s.hidden, gain=2.0)
        self._matrix(at + "in_proj_b", heads, s.hidden, gain=2.0)
        self._normal(at + "conv1d.weight", (channels, 1, s.conv_taps), 0.5)
        # Slow decays, so that the recurrent state remembers tens of tokens.
        self._normal(at + "A_log", (heads,), 1.0, mean=-1.5)
        self._normal(at + "dt_bias", (heads,), 0.7, mean=-2.0)
        self._norm(at + "norm", s.value_dim, mean=1.0)
        self._matrix(at + "out_proj", s.hidden, values, gain=0.6)

    def _attention(self, at: str) -> None:
        s = self.sizes
        queries, keys = s.heads * s.head_dim, s.kv_heads * s.head_dim
        self._matrix(at + "q_proj", 2 * queries, s.hidden, gain=2.0)
        self._matrix(at + "k_proj", keys, s.hidden, gain=2.0)
        self._matrix(at + "v_proj", keys, s.hidden, gain=2.0)
        self._matrix(at + "o_proj", s.hidden, queries, gain=1.2)
        self._norm(at + "q_norm", s.head_dim)
        self._norm(at + "k_norm", s.head_dim)
        index_rows = (s.indexer_heads + 1) * s.indexer_dim
        self._matrix(at + "indexer.index_qk_proj", index_rows, s.hidden, gain=2.0)
        self._norm(at + "indexer.q_layernorm", s.indexer_dim)
        self._norm(at + "indexer.k_layernorm", s.indexer_dim)

    def _moe(self, at: str) -> None:
        s = self.sizes
        self._matrix(at + "gate", s.experts, s.hidden, gain=4.0)
        gate_up = (s.experts, 2 * s.expert_width, s.hidden)
        down = (s.experts, s.hidden, s.expert_width)
        self._normal(at + "experts.gate_up_proj", gate_up, 2.0 / math.sqrt(s.hidden))
        self._normal(at + "experts.down_proj", down, 0.6 / math.sqrt(s.expert_width))
        self._matrix(at + "shared_expert.gate_proj", s.shared_width, s.hidden, gain=2.0)
        self._matrix(at + "shared_expert.up_proj", s.shared_width, s.hidden, gain=2.0)
        self._matrix(at + "shared_expert.down_proj", s.hidden, s.shared_width, gain=0.5)
        self._matrix(at + "shared_expert_gate", 1, s.hidden, gain=2.0)


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def write_checkpoint(out_dir: Path, config: Json, tensors: dict[str, Tensor]) -> None:
    """Deal the tensors into two files, so that a loader needs the index."""
    write_json(out_dir / "config.json", config)
    names = sorted(tensors)
    weight_map: dict[str, str] = {}
    for part in range(2):
        file = f"model-{part + 1:05}-of-00002.safetensors"
        chosen = {name: tensors[name] for name in names[part::2]}
        save_file(chosen, out_dir / file, metadata={"format": "pt"})
        (out_dir / file).chmod(0o644)
        weight_map |= dict.fromkeys(chosen, file)
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    write_json(out_dir / "model.safetensors.index.json", index)


def quantize_experts(name: str, experts: Tensor, stored: dict[str, Tensor]) -> Tensor:
    """Add each expert's FP8 matrices and block scales to `stored`, and return their values."""
    at, fused = name.rsplit(".", 1)
    parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
    values = experts.float()
    for number, expert in enumerate(values):
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
            weight, scales = fp8.quantize(matrix, torch.bfloat16)
            stored[f"{at}.{number}.{part}.weight"] = weight
            stored[f"{at}.{number}.{part}.weight{fp8.SCALE_SUFFIX}"] = scales
            matrix.copy_(weight.float() * fp8.spread(scales, weight))
    return values


def quantize(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the tensors of the FP8 release, and the exact values that they stand for."""
    stored: dict[str, Tensor] = {}
    exact = dict(tensors)
    for name, tensor in tensors.items():
        if ".mlp.experts." in name:
            exact[name] = quantize_experts(name, tensor, stored)
        elif ".shard_" in name:
            table = name.split("shard_")[0]
            largest = max(t.abs().max() for n, t in tensors.items() if n.startswith(table))
            scale = stored[table + "weight_scale"] = (largest / fp8.LARGEST).reshape(1)
            stored[name] = fp8.narrow(tensor, scale)
            exact[name] = stored[name].float() * scale.float()
        else:
            stored[name] = tensor
    return stored, exact


def dequantize(stored: dict[str, Tensor], experts: int) -> dict[str, Tensor]:
    """Return the exact values of the FP8 release's tensors, as the BF16 release names them."""
    exact = fp8.dequantize(stored)
    for name in list(exact):
        if ".shard_" in name:
            exact[name] = exact[name].float() * stored[name.split("shard_")[0] + "weight_scale"]
        elif name.endswith("ngram_embedding.weight_scale"):
            del exact[name]
        elif name.endswith(".experts.0.up_proj.weight"):
            at = name.removesuffix("0.up_proj.weight")
            gate, up, down = (
                torch.stack([exact.pop(f"{at}{e}.{part}_proj.weight") for e in range(experts)])
                for part in ("gate", "up", "down")
            )
            exact |= {at + "gate_up_proj": torch.cat([gate, up], dim=1), at + "down_proj": down}
    return exact


def write_layout(layout: str, s: Sizes, seed: int, out_dir: Path, scratch: Path) -> Path:
    """Write the checkpoint, and return the folder that transformers is to load."""
    config, tensors = build_config(s), Checkpoint(s, seed).tensors
    if layout == "fp8":
        stored, exact = quantize(tensors)
        write_checkpoint(out_dir, {**config, "quantization_config": fp8.settings()}, stored)
        write_checkpoint(scratch, config, exact)
        return scratch
    if layout == "saved":
        write_checkpoint(scratch, config, tensors)
        loaded = load_model(scratch, torch.bfloat16)
        # A loaded model would be saved in the layout that it came in.
        fresh = Qwen4ExpForCausalLM(loaded.config).to(torch.bfloat16)
        fresh.load_state_dict(loaded.state_dict())
        fresh.save_pretrained(out_dir)
        (out_dir / "model.safetensors").chmod(0o644)
    else:
        write_checkpoint(out_dir, config, tensors)
    return out_dir


def load_model(directory: Path, dtype: torch.dtype) -> Qwen4ExpForCausalLM:
    model, report = Qwen4ExpForCausalLM.from_pretrained(
        directory,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if any(report.values()):
        raise SystemExit(f"the checkpoint does not match the model: {report}")
    return model.eval()
