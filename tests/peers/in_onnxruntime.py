"""Times a trained Parakeet model in ONNX Runtime, from the samples to the transcript.

The graphs are exported from transformers for clips of any length. They are in f32, since ONNX
Runtime has no 16-bit products for x86.
"""

from __future__ import annotations

import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy
import onnxruntime
import torch
from in_transformers_speech import features, load_network
from transformers import AutoConfig, AutoProcessor

EXPORT_FRAMES, CHECK_FRAMES = 64, 203
TOLERANCE = 1e-4  # of the largest output


class Part(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network


class Encoder(Part):
    def forward(self, mel: Any) -> Any:
        if self.network.config.model_type == "parakeet_ctc":
            return self.network(mel).logits
        return self.network.get_audio_features(mel).pooler_output


class Predictor(Part):
    def forward(self, token: Any, hidden: Any, cell: Any) -> tuple[Any, Any, Any]:
        decoder = self.network.decoder
        output, (hidden, cell) = decoder.lstm(decoder.embedding(token), (hidden, cell))
        return decoder.decoder_projector(output)[0, 0], hidden, cell


class Joint(Part):
    def forward(self, frame: Any, prediction: Any) -> Any:
        return self.network.joint(prediction, frame)


class Graph:
    def __init__(self, folder: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Each graph has a pool, whose threads would otherwise spin on the cores of the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        self.names = [each.name for each in self.session.get_inputs()]

    def __call__(self, *inputs: Any) -> Any:
        return self.session.run(None, dict(zip(self.names, inputs, strict=True)))


def first_state(config: Any) -> Any:
    return numpy.zeros((config.num_decoder_layers, 1, config.decoder_hidden_size), numpy.float32)


def export(model: Path, folder: Path, threads: int) -> None:
    """Fail unless the encoder's graph gives transformers' output at another length."""
    network = load_network(model, dtype="float32", attn_implementation="eager")
    config = network.config

    def write(name: str, part: Part, inputs: tuple[Any, ...], **options: Any) -> None:
        (folder / name).mkdir(parents=True, exist_ok=True)
        path = str(folder / name / "model.onnx")
        torch.onnx.export(part.eval(), inputs, path, dynamo=False, **options)

    mel = torch.randn(1, CHECK_FRAMES, config.encoder_config.num_mel_bins)
    axes = {"input_names": ["mel"], "dynamic_axes": {"mel": {1: "frames"}}}
    write("encoder", Encoder(network), (mel[:, :EXPORT_FRAMES],), **axes)
    if config.model_type != "parakeet_ctc":
        state = torch.from_numpy(first_state(config))
        write("predictor", Predictor(network), (torch.tensor([[0]]), state, state.clone()))
        write("joint", Joint(network), tuple(torch.zeros(2, config.decoder_hidden_size)))
    expected = Encoder(network)(mel).numpy()
    (actual,) = Graph(folder / "encoder", threads)(mel.numpy())
    error = abs(actual - expected).max() / abs(expected).max()
    if not error <= TOLERANCE:
        raise SystemExit(f"the exported encoder is off by {error:.1e} of its largest output")
    (folder / "checked").write_text(f"ONNX's encoder is within {error:.1e} of transformers'")


class Engine:
    def __init__(self, args: Namespace) -> None:
        torch.set_grad_enabled(False)
        if not (args.onnx / "checked").exists():
            export(args.model, args.onnx, args.threads)
        self.config = AutoConfig.from_pretrained(args.model)
        self.processor = AutoProcessor.from_pretrained(args.model)
        parts = (path.parent for path in args.onnx.glob("*/model.onnx"))
        self.graphs = {part.name: Graph(part, args.threads) for part in parts}

    def decode(self, frames: Any) -> list[int]:
        """Greedy decoding of a token-and-duration transducer."""
        config, predictor, joint = self.config, self.graphs["predictor"], self.graphs["joint"]
        blank, state = config.blank_token_id, [first_state(config)] * 2
        prediction, *state = predictor(numpy.array([[blank]]), *state)
        tokens, at, at_this_frame = [], 0, 0
        while at < len(frames):
            (logits,) = joint(frames[at], prediction)
            token = int(logits[: config.vocab_size].argmax())
            duration = config.durations[logits[config.vocab_size :].argmax()]
            if token != blank:
                tokens.append(token)
                prediction, *state = predictor(numpy.array([[token]]), *state)
            at_this_frame += 1
            if duration or token == blank or at_this_frame == config.max_symbols_per_step:
                at, at_this_frame = at + max(duration, 1), 0
        return tokens

    def time(self, samples: Any) -> tuple[float, str]:
        began = time.perf_counter()
        ((frames,),) = self.graphs["encoder"](features(self.processor, samples).numpy())
        tokens = self.decode(frames) if "joint" in self.graphs else frames.argmax(-1).tolist()
        (text,) = self.processor.batch_decode([tokens], skip_special_tokens=True)
        return time.perf_counter() - began, text
