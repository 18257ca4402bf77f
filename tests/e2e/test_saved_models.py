"""Checkpoints and adapters as transformers, PEFT and the hub's cache leave them."""

import json
import os
import shutil
import struct
import sys

import pytest
from harness import FIXTURES, ROOT, config_of, gramline, json_lines, run_batch
from tensor_files import edited_copy, read_raw, write_raw

sys.path.insert(0, str(ROOT / "tests"))
import check_fixture

CPU = ["--device", "cpu", "--threads", 1]
LLAMA, LONGCAT, QWEN = (FIXTURES / name for name in ("llama-tiny", "longcat-odd", "qwen4-exp-odd"))
LORA = FIXTURES / "lora/llama-tiny/broad"
VARIANTS = json_lines((FIXTURES / "settings.jsonl").read_text())
REQUEST = {"prompt_ids": [3, 9, 27, 81, 5], "max_tokens": 3, "temperature": 0, "logprobs": 0}
HEAD, WORDS = "lm_head.weight", "model.embed_tokens.weight"


def answer(model, *flags, request=REQUEST, **options):
    (result,) = run_batch(model, [request], *CPU, *flags, **options)
    return result["token_ids"], result["logprobs"]


def adapted(adapter, model=LLAMA, **options):
    return answer(model, f"--lora=a={adapter}", request={**REQUEST, "adapter": "a"}, **options)


def refusal(model, *flags, **options):
    done = gramline("run", model, "--input", "-", *CPU, *flags, **options)
    assert done.returncode == 2, done.stderr
    return done.stderr


def with_tensors(source, folder, tensors, **settings):
    """A copy that has these tensors alone."""
    return edited_copy(source, folder, dict.fromkeys(read_raw(source)) | tensors, **settings)


def turned(tensor):
    """Other values of the same shape."""
    dtype, shape, raw = tensor
    return dtype, shape, raw[4:] + raw[:4]


def write_variant(variant, folder):
    vectors = {
        name: ("F32", [len(values)], struct.pack(f"<{len(values)}f", *values))
        for name, values in variant["vectors"].items()
    }
    config = config_of(edited_copy(FIXTURES / variant["fixture"], folder, vectors))
    text = config.get("text_config", config)
    text.update(variant["settings"])
    for key in variant["absent"]:
        text.pop(key, None)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant["name"])
def test_other_settings_meet_the_goldens(variant, tmp_path):
    request = check_fixture.to_request(variant["case"], FIXTURES)
    results = run_batch(write_variant(variant, tmp_path), [request], *CPU, "--dtype", "f32")
    check_fixture.compare_f32([variant["case"]], results)


@pytest.mark.parametrize("name", ["llama-yarn", "qwen4-yarn", "longcat-yarn"])
def test_yarn_multiplies_the_context(name, tmp_path):
    write_variant(next(variant for variant in VARIANTS if variant["name"] == name), tmp_path)
    assert "has only 128 positions" in refusal(tmp_path, "--max-context", 129)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "granite"}, 'model_type must be "llama"'),
        ({"architectures": ["Mine"], "auto_map": {"AutoModel": "my.Mine"}}, "architecture Mine"),
        ({"is_causal": False}, "is_causal is false"),
        ({"sliding_window": 16}, "sliding_window is 16"),
        ({"attention_chunk_size": 16}, "attention_chunk_size is 16"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config is set"),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files is set"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "whose rope_theta would be lost"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention has param"),
        (
            {"partial_rotary_factor": 0.5, "rope_parameters": {"type": "linear", "factor": 2}},
            "partial_rotary_factor must be 1",
        ),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a number"),
        ({"transformers_weights": "../other.safetensors"}, "must be a file of"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_setting_that_is_not_applied_is_refused_by_name(settings, cause, tmp_path):
    assert cause in refusal(edited_copy(LLAMA, tmp_path, **settings))


def test_what_changes_no_output_is_passed_over(tmp_path):
    scalar = ("F32", [1], bytes(4))
    extras = ["model.rotary_emb.inv_freq", "v_head.summary.bias", "model.layers.0.mlp.input_scale"]
    settings = {"architectures": ["FSDPLlamaForCausalLM"], "sliding_window": 1024}
    settings["eos_token_id"] = [2, 50256]
    notes = {"limits": [float("inf"), -float("inf"), float("nan"), 10**30], "say": 'NaN \\" NaN'}
    edited_copy(LLAMA, tmp_path, dict.fromkeys(extras, scalar), **settings, **notes)
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert answer(tmp_path) == answer(LLAMA)


def longcat_as_saved(spare, fused):
    """transformers 5.17 keeps a spare gate and up projection for each identity expert."""
    config, tensors = config_of(LONGCAT), read_raw(LONGCAT)
    routed = config["n_routed_experts"]
    stored = routed + spare * config["zero_expert_num"]
    for layer in range(config["num_layers"]):
        stem = f"model.layers.{layer}.mlp.experts"
        dtype, (rows, columns), raw = tensors[f"{stem}.0.up_proj.weight"]
        gate_ups = [f"{stem}.{e}.{x}_proj.weight" for e in range(stored) for x in ("gate", "up")]
        tensors |= dict.fromkeys(gate_ups[2 * routed :], (dtype, [rows, columns], raw))
        if fused:
            downs = [f"{stem}.{e}.down_proj.weight" for e in range(routed)]
            for name, parts, shape in (
                ("gate_up_proj", gate_ups, [stored, 2 * rows, columns]),
                ("down_proj", downs, [routed, columns, rows]),
            ):
                joined = b"".join(tensors.pop(part)[2] for part in parts)
                tensors[f"{stem}.{name}"] = (dtype, shape, joined)
    return tensors


@pytest.mark.parametrize(("spare", "fused"), [(True, False), (True, True), (False, True)])
def test_longcat_from_save_pretrained(spare, fused, tmp_path):
    assert answer(with_tensors(LONGCAT, tmp_path, longcat_as_saved(spare, fused))) == answer(
        LONGCAT
    )


def test_qwen_with_each_table_in_one_tensor(tmp_path):
    tensors = read_raw(QWEN)
    for name in sorted(name for name in tensors if ".shard_" in name):
        dtype, (rows, width), raw = tensors.pop(name)
        whole = name.split("shard_")[0] + "weight"
        _, (earlier, _), start = tensors.get(whole, (dtype, [0, width], b""))
        tensors[whole] = (dtype, [earlier + rows, width], start + raw)
    with_tensors(QWEN, tmp_path, tensors)
    assert answer(tmp_path) == answer(tmp_path, "--tables", "disk") == answer(QWEN)


@pytest.mark.parametrize("model", [LLAMA, LONGCAT, QWEN], ids=lambda path: path.name)
def test_a_tied_model_stores_either_matrix_or_both(model, tmp_path):
    tensors = read_raw(model)
    words = tensors.pop(WORDS)

    def run(name, stored, tied):
        kept = {**tensors, HEAD: None, **stored}
        return answer(with_tensors(model, tmp_path / name, kept, tie_word_embeddings=tied))

    same = run("same", {WORDS: words, HEAD: words}, False)
    assert run("words", {WORDS: words}, True) == run("head", {HEAD: words}, True) == same
    both = {WORDS: words, HEAD: turned(words)}
    assert run("both", both, True) == run("untied", both, False) != same


def test_a_model_that_was_saved_without_its_head(tmp_path):
    tensors = {name.removeprefix("model."): tensor for name, tensor in read_raw(LLAMA).items()}
    with_tensors(LLAMA, tmp_path, tensors, architectures=["LlamaModel"])
    assert answer(tmp_path) == answer(LLAMA)


def test_the_config_may_name_its_weights(tmp_path):
    other = {WORDS: turned(read_raw(LLAMA)[WORDS])}
    edited_copy(LLAMA, tmp_path, other, transformers_weights="model.fp16.safetensors")
    shutil.copy(LLAMA / "model.safetensors", tmp_path / "model.fp16.safetensors")
    assert answer(tmp_path) == answer(LLAMA)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pytorch_model.bin", "pytorch_model.bin is a PyTorch pickle"),
        ("model.fp16.safetensors", "model.fp16.safetensors is a variant"),
        ("model-00001-of-00002.safetensors", "a shard without its index"),
        ("tiny.gguf", "tiny.gguf is in GGUF"),
    ],
)
def test_weights_in_another_form_are_named(name, cause, tmp_path):
    shutil.copy(LLAMA / "config.json", tmp_path)
    (tmp_path / name).touch()
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("model.safetensors", os.mkfifo, "is not a regular file"),
        ("generation_config.json", lambda path: path.symlink_to("../blobs/0a"), "is a link to a"),
        ("config.json", lambda path: path.write_text("{}", "utf-16"), "is not JSON in UTF-8"),
        (
            "tokenizer.json",
            lambda path: path.write_text("version https://git-lfs.example/spec/v1\n"),
            "is a Git LFS pointer",
        ),
    ],
    ids=["fifo", "broken-link", "utf-16", "lfs"],
)
def test_a_file_that_is_not_its_content_is_named(name, make, cause, tmp_path):
    (edited_copy(LLAMA, tmp_path) / name).unlink(missing_ok=True)
    make(tmp_path / name)
    assert f"{name} {cause}" in refusal(tmp_path)


def test_more_shards_than_open_files(tmp_path):
    source = FIXTURES / "longcat-tiny"
    files = {}
    for number, (name, tensor) in enumerate(read_raw(source).items()):
        files[name] = f"model-{number}.safetensors"
        write_raw(tmp_path / files[name], {name: tensor})
    assert len(files) > 200
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    shutil.copy(source / "config.json", tmp_path)
    assert answer(tmp_path, launcher=["prlimit", "--nofile=200:1024"]) == answer(source)
    said = refusal(tmp_path, launcher=["prlimit", "--nofile=200"])
    assert f"has {len(files)} shards" in said
    assert "limit on open files is 200" in said


def cache(hub, name, source):
    repository = hub / f"models--{name.replace('/', '--')}"
    shutil.copytree(source, repository / "snapshots/0a1b")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0a1b")
    return repository


def test_the_cache_serves_models_and_adapters_under_variables(tmp_path):
    repository = cache(tmp_path / "a/b/hub", "org/tiny", LLAMA)
    cache(tmp_path / "a/b/hub", "org/lora", LORA)
    env = {"HOME": str(tmp_path), "HF_HOME": "~/$ONE/${TWO}", "ONE": "a", "TWO": "b"}
    env |= {"HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": ""}
    assert adapted("org/lora", "org/tiny", env=env) == adapted(LORA)
    (repository / "refs/main").unlink()
    assert f"give a folder of {repository}/snapshots" in refusal("org/tiny", env=env)


def test_an_adapter_is_not_taken_for_a_model(tmp_path):
    assert "is an adapter; give it as --lora NAME=DIR, and its base (llama-tiny)" in refusal(LORA)
    for source in (LLAMA, LORA):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    assert "also has an adapter_config.json" in refusal(tmp_path)
    assert adapted(tmp_path, tmp_path) == adapted(LORA)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"target_modules": ["v_proj"]}, ".v_proj."),
        ({"target_modules": r".*\.mlp\..*"}, ".mlp."),
        ({"exclude_modules": r".*\.mlp\..*"}, ".self_attn."),
        ({"exclude_modules": ["gate_proj", "up_proj", "down_proj"]}, ".self_attn."),
        ({"layers_to_transform": [2], "layers_pattern": "layers"}, ".layers.2."),
        ({"layers_to_transform": 0}, ".layers.0."),
    ],
)
def test_only_the_targets_of_an_adapter_apply(settings, kept, tmp_path):
    tensors = {name: tensor for name, tensor in read_raw(LORA).items() if kept in name}
    wanted = adapted(with_tensors(LORA, tmp_path / "cut", tensors, target_modules=".*"))
    assert adapted(edited_copy(LORA, tmp_path / "whole", **settings)) == wanted


def test_what_changes_no_output_of_an_adapter_is_passed_over(tmp_path):
    words = read_raw(LLAMA)[WORDS]
    saved = {f"base_model.model.{name}": words for name in (WORDS, HEAD)}
    bare = {name.removeprefix("base_model.model."): t for name, t in read_raw(LORA).items()}
    assert adapted(with_tensors(LORA, tmp_path, bare | saved, bias="all")) == adapted(LORA)
    edited_copy(LORA, tmp_path, {f"base_model.model.{HEAD}": turned(words)})
    assert f"{HEAD} differs from the model's" in refusal(LLAMA, f"--lora=a={tmp_path}")


def test_an_adapter_may_also_target_the_vision_tower(tmp_path):
    model, source = FIXTURES / "qwen4-exp-tiny", FIXTURES / "lora/qwen4-exp-tiny/narrow"
    stem, zeros = "base_model.model.model.visual.blocks.0.attn.qkv", ("F32", [1, 1], bytes(4))
    edited_copy(source, tmp_path, {f"{stem}.lora_{half}.weight": zeros for half in "AB"})
    assert adapted(tmp_path, model) == adapted(source, model)


def test_lora_alpha_defaults_to_8(tmp_path):
    wanted = adapted(edited_copy(LORA, tmp_path, lora_alpha=8))
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    del config["lora_alpha"]
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert adapted(tmp_path) == wanted


def test_the_processors_settings_hide_the_older_file(tmp_path):
    source = FIXTURES / "parakeet-tdt-tiny"
    copy = shutil.copytree(source, tmp_path / "model")
    settings = json.loads((copy / "processor_config.json").read_text())["feature_extractor"]
    del settings["preemphasis"]
    (copy / "processor_config.json").write_text(json.dumps({"audio_processor": settings}))
    (copy / "preprocessor_config.json").write_text(json.dumps({"preemphasis": 0.1}))
    case = check_fixture.load_cases(source)[0]
    results = run_batch(copy, [check_fixture.to_request(case, source)], *CPU, "--dtype", "f32")
    check_fixture.compare_f32([case], results)


def test_another_activation_of_parakeets_subsampling_is_refused(tmp_path):
    source = FIXTURES / "parakeet-ctc-odd"
    encoder = {**config_of(source)["encoder_config"], "subsampler_hidden_act": "gelu"}
    assert "subsampler_hidden_act" in refusal(edited_copy(source, tmp_path, encoder_config=encoder))
