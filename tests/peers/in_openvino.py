"""Times OpenVINO GenAI, from a GGUF file or a folder of its own format."""

from __future__ import annotations

import json
from argparse import Namespace

import numpy
import openvino
import openvino_genai
from timing import Load


class Engine:
    def __init__(self, args: Namespace, file: str, dtype: str, attention: str) -> None:
        able = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if {"f32": "FP32", "f16": "FP16", "bf16": "BF16"}[dtype] not in able:
            raise SystemExit(f"OpenVINO does not compute in {dtype} on this CPU")
        options = {
            "INFERENCE_NUM_THREADS": args.threads,
            "INFERENCE_PRECISION_HINT": dtype,
            # By default the KV cache has 8 bits, and so have the activations of some products.
            "KV_CACHE_PRECISION": "bf16" if dtype == "bf16" else "f16",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "ATTENTION_BACKEND": {"paged": "PA", "stateful": "SDPA"}[attention],
        }
        if attention == "paged":
            scheduler = options["scheduler_config"] = openvino_genai.SchedulerConfig()
            scheduler.enable_prefix_caching = False
            scheduler.cache_size = 1  # GB
            prompts = max(args.prefill_tokens, args.requests * args.prompt_tokens)
            scheduler.max_num_batched_tokens = prompts
        self.pipeline = openvino_genai.LLMPipeline(args.files[file], "CPU", **options)
        self.vocabulary = json.loads((args.model / "config.json").read_text())["vocab_size"]

    def time(self, load: Load) -> float:
        ids = numpy.random.randint(self.vocabulary, size=(load.requests, load.prompt))
        inputs = openvino_genai.TokenizedInputs(*map(openvino.Tensor, (ids, numpy.ones_like(ids))))
        config = openvino_genai.GenerationConfig(max_new_tokens=load.output, ignore_eos=True)
        raw = self.pipeline.generate(inputs, config).perf_metrics.raw_metrics
        seconds = [microseconds / 1e6 for microseconds in raw.token_infer_durations]
        return load.rate(list(zip(seconds, raw.m_batch_sizes, strict=True)))
