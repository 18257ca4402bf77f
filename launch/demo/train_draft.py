"""Train a draft (MTP) layer for the demo model, which itself stays as it is.

    python train_draft.py kjv.txt model

The text is train.py's. The layer goes into model/mtp.safetensors. It learns to give what the trunk
will give one position later: its odds for each token, and its last state, from which the next draft
is made. Needs torch, tokenizers and safetensors.
"""

import argparse
from pathlib import Path

import torch
from network import HIDDEN, Network
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional
from train import GENERATION_CONFIG, HELD_OUT_EVERY, Corpus, read_chapters

LAYER = "model.mtp.layers.0."
BATCH, LEARNING_RATE, WARM_UP = 2, 8e-3, 0.03
STATE_COST = 2.0  # of an error in the state, beside one in the odds
CHECKS = 5  # of the held-out agreement


def add_draft_layer(network: Network) -> dict[str, Tensor]:
    """Start the layer as a copy of the trunk's last half layer, and return its weights."""
    trunk = network.weights
    draft = {
        LAYER + "enorm.m.weight": torch.ones(HIDDEN),
        LAYER + "hnorm.m.weight": torch.ones(HIDDEN),
        LAYER + "eh_proj.weight": torch.randn(HIDDEN, 2 * HIDDEN) * 0.04,
        "model.mtp.norm.weight": trunk["model.norm.weight"].clone(),
    }
    for part in ("input_layernorm", "self_attn", "post_attention_layernorm", "mlps"):
        source = f"model.layers.1.{part}.1"
        name = LAYER + ("transformer_layer.mlp" if part == "mlps" else part)
        draft |= {k.replace(source, name): w.clone() for k, w in trunk.items() if source in k}
    trunk |= {name: weight.requires_grad_() for name, weight in draft.items()}
    return draft


def draft_states(network: Network, states: Tensor, tokens: Tensor) -> Tensor:
    """Each row takes a state, and the token after that state's position."""
    words = functional.embedding(tokens, network.weights["model.embed_tokens.weight"])
    both = [network.norm(LAYER + "enorm.m", words), network.norm(LAYER + "hnorm.m", states)]
    y = network.linear(LAYER + "eh_proj", torch.cat(both, -1))
    y = y + network.attend(LAYER + "self_attn", network.norm(LAYER + "input_layernorm", y))
    normed = network.norm(LAYER + "post_attention_layernorm", y)
    y = y + network.dense(LAYER + "transformer_layer.mlp", normed)
    return network.norm("model.mtp.norm", y)


def compare(network: Network, windows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss, and the share of rows in which draft and trunk have the same best token."""
    tokens, temperature = windows[:, :-1], GENERATION_CONFIG["temperature"]
    states = network.states(tokens)
    drafted = draft_states(network, states[:, :-1], tokens[:, 1:]).flatten(0, 1)
    wanted = states[:, 1:].flatten(0, 1)
    logits, targets = (network.linear("lm_head", x / temperature) for x in (drafted, wanted))
    state_error = functional.mse_loss(drafted, wanted) / wanted.square().mean()
    loss = functional.cross_entropy(logits, targets.softmax(-1)) + STATE_COST * state_error
    return loss, (logits.argmax(-1) == targets.argmax(-1)).float().mean()


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("model_dir", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # so that the result does not depend on the number of cores

    network = Network("cpu")
    network.weights = {name: weight.detach() for name, weight in network.weights.items()}
    released = load_file(args.model_dir / "model.safetensors")
    for name, view in network.release_views().items():
        view.copy_(released[name])
    draft = add_draft_layer(network)

    chapters = read_chapters(args.text)
    tokenizer = Tokenizer.from_file(str(args.model_dir / "tokenizer.json"))
    seen = [chapter for i, chapter in enumerate(chapters, 1) if i % HELD_OUT_EVERY]
    corpus = Corpus.encode(seen, tokenizer, "cpu")
    unseen = chapters[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    held_out = Corpus.encode(unseen, tokenizer, "cpu").spread(8)

    optimizer = torch.optim.AdamW(draft.values(), betas=(0.9, 0.98), weight_decay=0.02, fused=True)
    for step in range(1, args.steps + 1):
        progress = step / (args.steps + 1)
        pace = min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * pace
        compare(network, corpus.sample(BATCH))[0].backward()
        torch.nn.utils.clip_grad_norm_(draft.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step * CHECKS % args.steps < CHECKS:
            with torch.no_grad():
                loss, agreement = compare(network, held_out)
            print(f"step {step}: held-out loss {loss:.3f}, agreement {agreement:.1%}", flush=True)

    path = args.model_dir / "mtp.safetensors"
    save_file({k: w.detach().bfloat16() for k, w in draft.items()}, path, {"format": "pt"})
    path.chmod(0o644)


if __name__ == "__main__":
    main()
