"""The demo model: LongCat-Flash-Lite's architecture at a small size, written for training.

Weights are one dictionary under the release's tensor names. Tables and experts are stacked, so
that each is one large operation; `release_tensors` takes them apart again.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

BOS, EOS = 1, 2
VOCAB, CONTEXT, HIDDEN, LAYERS, FFN = 2048, 512, 128, 2, 352
HEADS, RANK, NOPE, ROPE, VALUE = 4, 64, 16, 16, 32
EXPERTS, IDENTITY_EXPERTS, EXPERT_FFN, TOP_K, ROUTED_SCALE = 8, 4, 64, 3, 3.0
ORDER, SPLITS, TABLE_RATIO = 3, 2, 2
THETA, YARN_FACTOR = 10000.0, 2

TABLE_ROWS = [TABLE_RATIO * VOCAB + 2 * i + 1 for i in range(SPLITS * (ORDER - 1))]
TABLE_WIDTH = HIDDEN // len(TABLE_ROWS)

CONFIG: dict[str, Any] = {
    "architectures": ["LongcatFlashNgramForCausalLM"],
    "attention_bias": False,
    "bos_token_id": BOS,
    "emb_neighbor_num": ORDER,
    "emb_split_num": SPLITS,
    "eos_token_id": EOS,
    "expert_ffn_hidden_size": EXPERT_FFN,
    "ffn_hidden_size": FFN,
    "hidden_size": HIDDEN,
    "kv_lora_rank": RANK,
    "max_position_embeddings": CONTEXT,
    "mla_scale_kv_lora": True,
    "mla_scale_q_lora": True,
    "moe_topk": TOP_K,
    "n_routed_experts": EXPERTS,
    "ngram_vocab_size_ratio": TABLE_RATIO,
    "num_attention_heads": HEADS,
    "num_layers": LAYERS,
    "q_lora_rank": RANK,
    "qk_nope_head_dim": NOPE,
    "qk_rope_head_dim": ROPE,
    "rms_norm_eps": 1e-5,
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": YARN_FACTOR,
        "mscale": 1,
        "mscale_all_dim": 1,
        "original_max_position_embeddings": CONTEXT // YARN_FACTOR,
        "rope_type": "yarn",
    },
    "rope_theta": THETA,
    "routed_scaling_factor": ROUTED_SCALE,
    "torch_dtype": "bfloat16",
    "v_head_dim": VALUE,
    "vocab_size": VOCAB,
    "zero_expert_num": IDENTITY_EXPERTS,
    "zero_expert_type": "identity",
}


def initial_weights() -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}

    def matrix(name: str, rows: int, columns: int, std: float = 0.04) -> None:
        weights[f"{name}.weight"] = torch.randn(rows, columns) * std

    def norm(name: str, width: int = HIDDEN) -> None:
        weights[f"{name}.weight"] = torch.ones(width)

    def swiglu(name: str, width: int) -> None:
        matrix(f"{name}.gate_proj", width, HIDDEN)
        matrix(f"{name}.up_proj", width, HIDDEN)
        matrix(f"{name}.down_proj", HIDDEN, width, 0.005)

    matrix("model.embed_tokens", VOCAB, HIDDEN, 0.3)
    matrix("model.ngram_embeddings.embedders", sum(TABLE_ROWS), TABLE_WIDTH, 0.1)
    matrix("model.ngram_embeddings.post_projs", HIDDEN, HIDDEN)
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        for half in range(2):
            attention = f"{layer}.self_attn.{half}"
            norm(f"{layer}.input_layernorm.{half}")
            matrix(f"{attention}.q_a_proj", RANK, HIDDEN)
            norm(f"{attention}.q_a_layernorm", RANK)
            matrix(f"{attention}.q_b_proj", HEADS * (NOPE + ROPE), RANK)
            matrix(f"{attention}.kv_a_proj_with_mqa", RANK + ROPE, HIDDEN)
            norm(f"{attention}.kv_a_layernorm", RANK)
            matrix(f"{attention}.kv_b_proj", HEADS * (NOPE + VALUE), RANK)
            matrix(f"{attention}.o_proj", HIDDEN, HEADS * VALUE, 0.005)
            norm(f"{layer}.post_attention_layernorm.{half}")
            swiglu(f"{layer}.mlps.{half}", FFN)
        matrix(f"{layer}.mlp.router.classifier", EXPERTS + IDENTITY_EXPERTS, HIDDEN, 0.02)
        swiglu(f"{layer}.mlp.experts", EXPERTS * EXPERT_FFN)
    norm("model.norm")
    matrix("lm_head", VOCAB, HIDDEN)
    return weights


def yarn_angles() -> Tensor:
    """Return the angle of each rotary value at each position, [CONTEXT, 1, ROPE]."""

    def pair_turning(turns: int) -> float:
        return ROPE * math.log(CONTEXT / YARN_FACTOR / (2 * math.pi * turns), THETA) / 2

    low, high = max(math.floor(pair_turning(32)), 0), min(math.ceil(pair_turning(1)), ROPE - 1)
    pair = torch.arange(ROPE) // 2
    ramp = ((pair - low) / (high - low)).clamp(0, 1)
    frequencies = THETA ** (-2 * pair / ROPE) * (1 - ramp + ramp / YARN_FACTOR)
    return torch.arange(CONTEXT)[:, None, None] * frequencies


class Network:
    """No method reads a value back from the device, so the host can queue steps ahead."""

    def __init__(self, device: str) -> None:
        self.weights = {k: w.to(device).requires_grad_() for k, w in initial_weights().items()}
        self.dropout = 0.0
        # The routers' biases are steered, not learned. `loads` has the last batch's choices.
        self.biases = torch.zeros(LAYERS, EXPERTS + IDENTITY_EXPERTS, device=device)
        self.loads = torch.zeros_like(self.biases)
        self.crowding: dict[int, Tensor] = {}  # a loss for each layer: 1 when its loads are even

        angles = yarn_angles().to(device)
        self.cos, self.sin = angles.cos(), angles.sin()
        self.sin[..., 0::2] *= -1
        self.table_rows = torch.tensor(TABLE_ROWS, device=device)
        self.table_starts = self.table_rows.cumsum(0) - self.table_rows
        powers = [
            [pow(VOCAB, back, rows) * (back < 2 + i // SPLITS) for i, rows in enumerate(TABLE_ROWS)]
            for back in range(ORDER)
        ]
        self.powers = torch.tensor(powers, device=device)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"])

    def norm(self, name: str, x: Tensor, eps: float = 1e-5) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], self.weights[f"{name}.weight"], eps)

    def drop(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.dropout)

    def embed(self, tokens: Tensor) -> Tensor:
        """Hash every n-gram at once. `digit` looks one token further back at each turn."""
        digit, hashes = tokens, tokens[..., None] * self.powers[0]
        for back in range(1, ORDER):
            digit = functional.pad(digit[:, :-1], (1, 0)) * self.sees_back(tokens)
            hashes = hashes + digit[..., None] * self.powers[back]
        tables = self.weights["model.ngram_embeddings.embedders.weight"]
        rows = functional.embedding(hashes % self.table_rows + self.table_starts, tables)
        # Tables memorise readily, so whole rows are dropped, and twice as often as all else.
        rows = rows * functional.dropout(torch.ones_like(rows[..., :1]), 2 * self.dropout)
        words = functional.embedding(tokens, self.weights["model.embed_tokens.weight"])
        ngrams = self.linear("model.ngram_embeddings.post_projs", rows.flatten(2))
        return self.drop(words + ngrams) / (len(TABLE_ROWS) + 1)

    @staticmethod
    def sees_back(tokens: Tensor) -> Tensor:
        """An EOS hides itself, and all before it, from the n-grams of later tokens."""
        return functional.pad(tokens[:, :-1], (1, 0)) != EOS

    def rotate(self, x: Tensor) -> Tensor:
        swapped = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        length = x.shape[1]
        return torch.addcmul(x * self.cos[:length], swapped, self.sin[:length]).to(x.dtype)

    def attend(self, name: str, x: Tensor) -> Tensor:
        def expand(kind: str, latent: Tensor) -> Tensor:
            latent = self.norm(f"{name}.{kind}_a_layernorm", latent, 1e-6) * (HIDDEN / RANK) ** 0.5
            return self.linear(f"{name}.{kind}_b_proj", latent).unflatten(-1, (HEADS, -1))

        q, q_rotary = expand("q", self.linear(f"{name}.q_a_proj", x)).split([NOPE, ROPE], -1)
        latent, k_rotary = self.linear(f"{name}.kv_a_proj_with_mqa", x).split([RANK, ROPE], -1)
        k, v = expand("kv", latent).split([NOPE, VALUE], -1)
        q = torch.cat([q, self.rotate(q_rotary)], -1)
        k = torch.cat([k, self.rotate(k_rotary[:, :, None]).expand(-1, -1, HEADS, -1)], -1)
        heads = functional.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in (q, k, v.contiguous())),
            is_causal=True,
            scale=(1 + 0.1 * math.log(YARN_FACTOR)) ** 2 / (NOPE + ROPE) ** 0.5,
        )
        return self.drop(self.linear(f"{name}.o_proj", heads.transpose(1, 2).flatten(2)))

    def gated(self, name: str, x: Tensor) -> Tensor:
        gate = functional.silu(self.linear(f"{name}.gate_proj", x))
        return gate * self.linear(f"{name}.up_proj", x)

    def dense(self, name: str, x: Tensor) -> Tensor:
        return self.drop(self.linear(f"{name}.down_proj", self.gated(name, x)))

    def experts(self, layer: int, x: Tensor) -> Tensor:
        """Every expert sees every token, weighted by zero if unchosen: faster than sorting."""
        name = f"model.layers.{layer}.mlp"
        with torch.autocast(x.device.type, enabled=False):
            odds = self.linear(f"{name}.router.classifier", x).softmax(-1)
        best = (odds.detach() + self.biases[layer]).topk(TOP_K).indices
        chosen = torch.zeros_like(odds).scatter_(-1, best, 1.0)
        self.loads[layer] = load = chosen.mean((0, 1)) / TOP_K
        self.crowding[layer] = (load * odds.mean((0, 1))).sum() * len(load)
        real, identity = (odds * chosen * ROUTED_SCALE).split([EXPERTS, IDENTITY_EXPERTS], -1)
        inner = self.gated(f"{name}.experts", x).unflatten(-1, (EXPERTS, EXPERT_FFN))
        outer = self.linear(f"{name}.experts.down_proj", (inner * real[..., None]).flatten(2))
        return self.drop(outer) + identity.sum(-1, keepdim=True) * x

    def states(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for index in range(LAYERS):
            layer = f"model.layers.{index}"
            x = x + self.attend(f"{layer}.self_attn.0", self.norm(f"{layer}.input_layernorm.0", x))
            u = self.norm(f"{layer}.post_attention_layernorm.0", x)
            shortcut = self.experts(index, u)
            x = x + self.dense(f"{layer}.mlps.0", u)
            x = x + self.attend(f"{layer}.self_attn.1", self.norm(f"{layer}.input_layernorm.1", x))
            u = self.norm(f"{layer}.post_attention_layernorm.1", x)
            x = x + self.dense(f"{layer}.mlps.1", u) + shortcut
        return self.norm("model.norm", x)

    def logits(self, tokens: Tensor) -> Tensor:
        return self.linear("lm_head", self.states(tokens))

    def balance(self, rate: float) -> None:
        """Make the busy experts less likely to be chosen, and the idle ones more."""
        self.biases += rate * (1 / self.loads.shape[1] - self.loads).sign()

    def release_views(self) -> dict[str, Tensor]:
        """Return the weights under the release's names, unstacked but not copied."""
        views: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            if ".embedders." in name:
                pattern, parts = name.replace(".weight", ".{}.weight"), weight.split(TABLE_ROWS)
            elif ".post_projs." in name:
                pattern, parts = name.replace(".weight", ".{}.weight"), weight.split(TABLE_WIDTH, 1)
            elif ".experts." in name:
                pattern = name.replace(".experts.", ".experts.{}.")
                parts = weight.split(EXPERT_FFN, 1 if ".down_proj." in name else 0)
            else:
                pattern, parts = name, [weight]
            views |= {pattern.format(i): part.detach() for i, part in enumerate(parts)}
        for i, bias in enumerate(self.biases):
            views[f"model.layers.{i}.mlp.router.e_score_correction_bias"] = bias
        return views

    def release_tensors(self) -> dict[str, Tensor]:
        """Return a copy as released: BF16 but for the routers."""
        return {
            name: view.to(
                "cpu", torch.float32 if ".router." in name else torch.bfloat16, copy=True
            ).contiguous()
            for name, view in self.release_views().items()
        }
