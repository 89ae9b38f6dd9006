"""What a config says about quantization: which formats and flags are taken, and what is refused before a download."""

import json
import re

import pytest

from support.mock_hub import hub_in_use
from triptych_cli import flags, lineup, main
from triptych_cli.members import members_of
from triptych_common.errors import StartupError
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.hub import checkpoint_of, open_checkpoint
from triptych_common.models.quantization import Scheme, quantization_of
from triptych_common.settings import ModelSettings

MODEL = "maker/model"
Q_PROJ = "model.layers.0.self_attn.q_proj"

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "sym": True}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def compressed(format="pack-quantized", config=None, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups} | (config or {})


def parsed(folder, config, **files):
    for name, content in {"config": {"model_type": "llama"} | config, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return quantization_of(Checkpoint(MODEL, folder))


@pytest.fixture
def hub(tiny_llama, tmp_path, monkeypatch):
    with hub_in_use(tiny_llama, tmp_path, monkeypatch) as server:
        yield server


def describe(hub, quantization):
    config = json.loads(hub.files["config.json"]) | {"quantization_config": quantization}
    hub.files["config.json"] = json.dumps(config).encode()


def command_line(arguments):
    return flags.read_launch(main.parse(["serve", MODEL, *arguments.split()]), lineup.faults).models


def sent_weights(hub):
    return [name for name in hub.sent_bytes if name.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "modelopt", "config_groups": {}}, "modelopt"),
        (AWQ | {"version": "GEMV"}, "4-bit AWQ in the gemv layout"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"checkpoint_format": "marlin"}, "4-bit GPTQ in the marlin layout"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "2-bit GPTQ"),
        (GPTQ | {"pack_dtype": "int16"}, "GPTQ packed into int16"),
        (GPTQ | {"adapter": {"name": "lora"}}, "GPTQ with an EoRA adapter"),
        (FP8 | {"fmt": "e5m2"}, "FP8 in e5m2"),
        (compressed(num_bits=3), "pack-quantized format of int3 weights"),
        (compressed("mxfp4-pack-quantized", type="float"), "mxfp4-pack-quantized format of float4 weights"),
        (compressed(config={"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24-bitmask sparsity"),
        (
            compressed(
                config={
                    "transform_config": {"config_groups": {"v": {"type": "hadamard", "apply": [{"location": "input"}]}}}
                }
            ),
            "online hadamard transforms",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named_with_those_that_work(tmp_path, quantization, name):
    with pytest.raises(StartupError, match=f"{MODEL} is quantized with .*{name}; supported: .*FP8.*AWQ.*GPTQ"):
        parsed(tmp_path, {"quantization_config": quantization})


def test_formats_that_have_no_quantization_config_are_named(tmp_path):
    with pytest.raises(StartupError, match="quantized with MLX; supported"):
        parsed(tmp_path, {"quantization": {"bits": 4, "group_size": 64}})
    with pytest.raises(StartupError, match="quantized with modelopt; supported"):
        parsed(tmp_path, {}, hf_quant_config={"quantization": {"quant_algo": "FP8"}})


def test_gguf_is_named_as_a_file_a_folder_and_a_hub_model(hub, tmp_path):
    (tmp_path / "model.gguf").touch()
    for model in (tmp_path, tmp_path / "model.gguf", "maker/Model-GGUF", "maker/Model-GGUF:Q4_K_M"):
        with pytest.raises(StartupError, match="quantized with GGUF; supported"):
            open_checkpoint(str(model))
    assert not hub.sent_bytes


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"bits": 4}, "has no 'quant_method'"),
        ({"quant_method": "awq", "bits": 4}, "has no 'group_size'"),
        (GPTQ | {"group_size": 0}, "0 is not the size of a group"),
        (GPTQ | {"group_size": "128"}, "'128' is not the size of a group"),
        (FP8 | {"weight_block_size": [128]}, "cannot use the quantization_config"),
        (compressed(config={"ignore": ["re:*lm_head"]}), "nothing to repeat"),
        ("awq", "cannot use the quantization_config"),
    ],
)
def test_a_damaged_config_is_refused(tmp_path, quantization, cause):
    with pytest.raises(StartupError, match=re.escape(cause)):
        parsed(tmp_path, {"quantization_config": quantization})


@pytest.mark.parametrize(
    ("config", "files", "scheme"),
    [
        ({"text_config": {"quantization_config": FP8}}, {}, Scheme("fp8", 8, 128, 128)),
        ({"compression_config": compressed()}, {}, Scheme("packed", 4, 128)),
        ({}, {"quantize_config": {"bits": 8, "group_size": -1, "desc_act": True}}, Scheme("gptq", 8, None, 1, True)),
        ({}, {"quant_config": {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}}, Scheme("awq", 4, 64, 1, True)),
    ],
)
def test_the_config_is_found_where_older_libraries_put_it(tmp_path, config, files, scheme):
    assert parsed(tmp_path, config, **files).scheme_of(Q_PROJ) == scheme


@pytest.mark.parametrize(
    "quantization",
    [
        AWQ | {"modules_to_not_convert": ["visual", "layers.1.mlp"]},
        GPTQ | {"dynamic": {r"-:.*\.1\.mlp\..*": {}}},
        GPTQ | {"dynamic": {"lm_head": {}, "model.language_model.embed_tokens": {}, r"-:.*\.1\.mlp\..*": {}}},
        FP8 | {"ignored_layers": ["model.visual", "model.language_model.layers.1.mlp.up_proj"]},
        compressed(config={"ignore": ["lm_head", "re:visual.*", "model.layers.1.mlp.up_proj"]}),
    ],
    ids=lambda config: config["quant_method"],
)
def test_ignored_modules_are_float_under_any_of_their_names(tmp_path, quantization):
    scheme_of = parsed(tmp_path, {"quantization_config": quantization}).scheme_of
    for decoder in ("model", "model.language_model", "language_model.model"):
        assert scheme_of(f"{decoder}.layers.11.mlp.up_proj") and scheme_of(f"{decoder}.layers.1.self_attn.o_proj")
        assert not scheme_of(f"{decoder}.layers.1.mlp.up_proj") and not scheme_of(f"{decoder}.embed_tokens")
    for module in ("lm_head", "language_model.lm_head", "visual.merger.mlp.0", "model.visual.merger.mlp.0"):
        assert not scheme_of(module)


@pytest.mark.parametrize(
    ("quantization", "arguments"),
    [
        (AWQ, ""),
        (AWQ, "--quantization awq_marlin"),
        (GPTQ, "-q GPTQ"),
        (FP8, "--quantization fp8"),
        (compressed(), "--quantization compressed-tensors"),
        (None, "--quantization int8"),
    ],
)
def test_a_flag_that_agrees_with_the_checkpoint_is_taken(hub, quantization, arguments):
    describe(hub, quantization)
    (model,) = command_line(arguments)
    checkpoint_of(flags.build(ModelSettings, model.texts))
    assert sent_weights(hub)


@pytest.mark.parametrize(
    ("quantization", "arguments", "cause"),
    [
        ({"quant_method": "hqq"}, "", "is quantized with hqq; supported"),
        (AWQ, "--quantization gptq_marlin", "already quantized with awq, so --quantization gptq_marlin cannot apply"),
        (GPTQ, "--quantization int8", "already quantized with gptq, so --quantization int8 cannot apply"),
        (None, "--quantization fp8", "has float weights; only --quantization int8 rounds them"),
        (None, "--quantization bitsandbytes", "one of int8, fp8, compressed-tensors, awq, gptq, not 'bitsandbytes'"),
    ],
)
def test_a_format_or_a_flag_is_refused_before_any_weights_download(hub, quantization, arguments, cause):
    describe(hub, quantization)
    with pytest.raises(StartupError, match=cause):
        members_of(command_line(arguments))
    assert hub.sent_bytes["config.json"] and not sent_weights(hub)


def test_weights_that_autogptq_named_after_its_settings_are_found(hub):
    describe(hub, GPTQ)
    shard, *_ = (hub.files.pop(name) for name in sorted(hub.files) if ".safetensors" in name)
    hub.files["gptq_model-4bit-128g.safetensors"] = shard
    assert [path.name for path in open_checkpoint(MODEL).weight_files()] == ["gptq_model-4bit-128g.safetensors"]
