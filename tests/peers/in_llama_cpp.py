"""Times llama.cpp through its C interface. As in its own benchmark, no token is sampled."""

from __future__ import annotations

import random
import time
from argparse import Namespace
from typing import Any

import llama_cpp as llama
from timing import Load


class Engine:
    def __init__(self, args: Namespace, file: str, attention: str, batch: str) -> None:
        llama.llama_backend_init()
        if not any(name in llama.llama_print_system_info() for name in (b"AVX2 = 1", b"NEON = 1")):
            raise SystemExit("this llama.cpp has no vector instructions; build it for the machine")
        loading = llama.llama_model_default_params()
        loading.load_mode = llama.LLAMA_LOAD_MODE_NONE  # other engines could evict a mapped file
        self.model = llama.llama_model_load_from_file(bytes(args.files[file]), loading)
        if not self.model:
            raise SystemExit(f"llama.cpp cannot load {file}")
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))

        options = llama.llama_context_default_params()
        options.n_threads = options.n_threads_batch = args.threads
        options.flash_attn_type = {"plain": 0, "flash": 1}[attention]
        options.n_batch = max(args.prefill_tokens, args.requests * args.prompt_tokens)
        options.n_ubatch = int(batch)
        self.batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self.contexts = {}
        length = args.prompt_tokens + args.output_tokens
        for requests, tokens in (args.requests, length), (1, max(length, args.prefill_tokens)):
            options.n_seq_max, options.n_ctx = requests, requests * tokens
            self.contexts[requests] = llama.llama_init_from_model(self.model, options)

    def step(self, context: Any, requests: int, positions: range) -> tuple[float, int]:
        batch = self.batch
        batch.n_tokens = requests * len(positions)
        for row in range(batch.n_tokens):
            batch.seq_id[row][0], offset = divmod(row, len(positions))
            batch.token[row], batch.n_seq_id[row] = random.randrange(self.vocabulary), 1
            batch.pos[row], batch.logits[row] = positions[offset], offset == len(positions) - 1
        began = time.perf_counter()
        if llama.llama_decode(context, batch) != 0:
            raise SystemExit("llama.cpp refused a batch")
        llama.llama_synchronize(context)
        return time.perf_counter() - began, requests

    def time(self, load: Load) -> float:
        context = self.contexts[load.requests]
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        later = range(load.prompt, load.prompt + load.output - 1)
        steps = [range(load.prompt), *(range(position, position + 1) for position in later)]
        return load.rate([self.step(context, load.requests, positions) for positions in steps])
