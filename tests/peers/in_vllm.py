"""Times vLLM's CPU back end."""

from __future__ import annotations

import os
import random
import time
import uuid
from argparse import Namespace

from timing import Load


class Engine:
    def __init__(self, args: Namespace, dtype: str, mode: str) -> None:
        # In one process, no polling scheduler takes a core from the worker's threads.
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind")
        from vllm import LLM

        longest = max(args.prefill_tokens + 1, args.prompt_tokens + args.output_tokens)
        self.engine = LLM(
            str(args.model),
            dtype=dtype,
            enforce_eager={"eager": True, "compiled": False}[mode],
            enable_prefix_caching=False,
            skip_tokenizer_init=True,
            max_model_len=longest,
            max_num_seqs=args.requests,
            max_num_batched_tokens=max(longest, args.requests * args.prompt_tokens),
            kv_cache_memory_bytes=1 << 30,
        ).llm_engine

    def time(self, load: Load) -> float:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling = SamplingParams(temperature=0, max_tokens=load.output, ignore_eos=True)
        sampling.output_kind = RequestOutputKind.DELTA
        vocabulary = range(self.engine.model_config.get_vocab_size())
        for _ in range(load.requests):
            prompt = {
                "type": "token",
                "prompt_token_ids": random.choices(vocabulary, k=load.prompt),
            }
            self.engine.add_request(uuid.uuid4().hex, prompt, sampling)
        steps = []
        while self.engine.has_unfinished_requests():
            began = time.perf_counter()
            tokens = sum(len(each.outputs[0].token_ids) for each in self.engine.step())
            steps.append((time.perf_counter() - began, tokens))
        return load.rate(steps)
