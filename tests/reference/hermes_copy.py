"""Make a copy of a ChatML model whose template renders tools in the Hermes style.

    python hermes_copy.py FOLDER [MODEL]

MODEL is a hub id, and by default SmolLM2-1.7B-Instruct. All files but the template are links into
the hub's cache.
"""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

TEMPLATE = Path(__file__).resolve().parents[1] / "fixtures/chat/hermes.jinja"
FILES = ["config.json", "generation_config.json", "model.safetensors"]
FILES += ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


def main(folder: str, model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    Path(folder).mkdir(parents=True)
    for name in FILES:
        Path(folder, name).symlink_to(hf_hub_download(model, name))
    shutil.copy(TEMPLATE, Path(folder, "chat_template.jinja"))


if __name__ == "__main__":
    main(*sys.argv[1:])
