"""Time a Parakeet model in Gramline, transformers and ONNX Runtime on the CPU, with equal threads.

    speech.py MODEL FILE... --onnx FOLDER [--seconds 30] [--rounds 3] [--threads T]

MODEL is a trained checkpoint. The files, which are mono at 16 kHz, are joined and repeated or cut
to make one clip. Every engine computes the features, runs the encoder and decodes, in rounds that
take turns; Gramline also reads the WAV bytes and answers over gRPC. A short trial finds the fastest
setting of transformers. The first run exports MODEL to FOLDER, for later runs to use.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import difflib
import functools
import itertools
import json
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import soundfile
from peer import Peer, PeerFailed, try_each
from timing import bench, parse_arguments, print_comparison, run, take_turns

RATE = 16000
WARM_UP_SECONDS, TRIAL_SECONDS = 1, 4
LEAST_AGREEMENT = 0.9  # engines round differently, but decoding that differs more is other work


def read_clip(files: list[Path], seconds: int) -> Any:
    parts = [soundfile.read(file, dtype="float32") for file in files]
    if any(samples.ndim != 1 or rate != RATE for samples, rate in parts):
        raise SystemExit("the files must be mono at 16 kHz")
    return numpy.resize(numpy.concatenate([samples for samples, _ in parts]), seconds * RATE)


def choose(args: Namespace, clip: Any) -> str:
    words = itertools.product(["transformers-speech"], ("bfloat16", "float32"), ("sdpa", "eager"))
    settings = ["/".join(each) for each in words]
    warm_up, trial = clip[: WARM_UP_SECONDS * RATE], clip[: TRIAL_SECONDS * RATE]
    times = {}
    for setting, ((seconds, _),) in try_each(settings, args, warm_up, [trial]):
        times[setting] = seconds
        print(f"trial of {setting} {seconds:.2f} s", flush=True)
    return min(times, key=lambda setting: times[setting])


def compare(args: Namespace, clip: Any, folder: Path) -> None:
    wav, batch, dtype = folder / "clip.wav", folder / "batch.jsonl", ("--dtype", args.dtype)
    soundfile.write(wav, clip, RATE)
    batch.write_text(json.dumps({"id": "clip", "audio": wav.name}) + "\n")
    words = run([args.gramline, "transcribe", args.model, wav, *dtype]).stdout.split()
    shares = []

    def time_gramline() -> float:
        (result,) = bench(args, "--input", batch, *dtype)
        shares.append(result["total"]["limit_share"])
        return float(result["total"]["seconds"])

    def time_peer(peer: Peer) -> float:
        ((seconds, text),) = peer.time([clip])
        agreement = difflib.SequenceMatcher(None, words, text.split(), autojunk=False).ratio()
        print(f"{peer.setting} agrees with {agreement:.0%} of Gramline's {len(words)} words")
        if not words or agreement < LEAST_AGREEMENT:
            raise SystemExit(f"Gramline heard {' '.join(words)!r}, and the peer {text!r}")
        return float(seconds)

    turns: dict[str, Callable[[], float]] = {"Gramline": time_gramline}
    rates = collections.defaultdict(list)
    with contextlib.ExitStack() as peers:
        for setting in ("onnxruntime", args.use or choose(args, clip)):
            peer = peers.enter_context(contextlib.closing(Peer(setting, args, clip)))
            turns[setting] = functools.partial(time_peer, peer)
        for engine, seconds in take_turns(turns, args.rounds):
            rates[engine].append(args.seconds / seconds)
            print(f"{engine} {seconds:.2f} s", flush=True)
    print((args.onnx / "checked").read_text())
    title = f"a clip of {args.seconds} s, in times real time with {args.threads} threads"
    print_comparison(title, rates.pop("Gramline"), shares, rates)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--onnx", type=Path, required=True, help="one folder for each model")
    parser.add_argument("--dtype", choices=["bf16", "f32"], default="bf16", help="Gramline's")
    parser.add_argument("--seconds", type=int, default=30, help="of the clip")
    parser.add_argument("--use", metavar="SETTING", help="of transformers, without a trial")
    args = parse_arguments(parser)
    try:
        with tempfile.TemporaryDirectory() as folder:
            compare(args, read_clip(args.files, args.seconds), Path(folder))
    except PeerFailed as failure:
        raise SystemExit(failure) from None


if __name__ == "__main__":
    main()
