"""`triptych serve A B`."""

import json
import re
import shlex
import subprocess
from types import SimpleNamespace

import httpx
import pytest
import torch

from support.adapters import write_adapter
from support.pictures import noise
from support.plans import planned
from support.processes import TRIPTYCH, free_ports, is_gone, is_healthy, started, wait_for
from support.quantized import quantize
from support.recordings import sound, wav
from support.rest import CHAT, body
from triptych_cli import flags, lineup, main
from triptych_cli.members import members_of
from triptych_common.errors import StartupError
from triptych_common.settings import GIB
from triptych_llm.worker import sizing


def models_of(line):
    return flags.read_launch(main.parse(["serve", *shlex.split(line)]), lineup.faults).models


def settings_of(line):
    return [member.settings for member in members_of(models_of(line))]


@pytest.fixture
def config(tmp_path):
    def write(*models, **top):
        (tmp_path / "c.yaml").write_text(json.dumps({**top, "models": models}, default=str))
        return f"--config {tmp_path / 'c.yaml'}"

    return write


def weight_bytes(folder):
    plan = planned(folder, "--device cpu")
    return plan["decoder_weight_bytes"] + plan["tower_weight_bytes"]


def test_flags_for_chat_pass_over_a_model_that_transcribes(tiny, tiny_vlm):
    line = """--served-model-name ear eye --max-model-len 900 --max-num-seqs 3 --limit-mm-per-prompt.audio 0
        --mm-processor-kwargs '{"do_image_splitting": false}'"""
    ear, eye = settings_of(f"{tiny('whisper')} {tiny_vlm} {line}")
    assert (ear.served_model_name, ear.max_model_len, ear.max_num_seqs) == (("ear",), None, 3)
    assert (eye.served_model_name, eye.max_model_len, eye.max_num_seqs) == (("eye",), 900, 3)
    assert (ear.limit_mm_per_prompt, eye.limit_mm_per_prompt) == (None, {"audio": 0})
    assert settings_of(f"{tiny('whisper')} --max-model-len 900")[0].max_model_len == 900


def test_an_entry_beats_the_top_of_the_file_and_loses_to_the_command_line(config, tiny_vlm, tiny_llama):
    entry = {"model": tiny_vlm, "seed": 2, "block-size": 32, "served-model-name": ["a", "b"], "rope-theta": 5}
    file = config(entry, tiny_llama, seed=1)
    first, second = settings_of(f"{file} --block-size 48")
    assert (first.seed, first.block_size, first.served_model_name) == (2, 48, ("a", "b"))
    assert (second.seed, second.block_size, second.served_model_name) == (1, 48, ())
    assert (first.hf_overrides, second.hf_overrides) == ({"rope_theta": 5}, None)
    assert [each.seed for each in settings_of(f"{tiny_vlm} {file}")] == [2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a a", "two models are named a"),
        ("a b --served-model-name x x", "two models are named x"),
        ("a b --served-model-name x", "one name for each of the 2 models"),
        ("a b --revision v1", "--revision can only be for one model"),
        ("a b --llm-port 1234", "--llm-port can only be for one model"),
        ("a b --chat-template absent.jinja", "^--chat-template 'absent.jinja': no such file"),
        ("a b --model a", "MODEL and --model differ"),
    ],
)
def test_flags_that_cannot_hold_for_all_are_refused(line, message):
    with pytest.raises(StartupError, match=message):
        models_of(line)


def test_a_key_for_one_model_is_refused_since_the_gateway_would_be_open(config):
    with pytest.raises(StartupError, match="--api-key is the same for all models"):
        models_of(config("a", {"model": "b", "api-key": "secret"}))


def test_models_on_one_card_leave_room_for_each_other(config, tiny_vlm, tiny_llama):
    vlm, llama = settings_of(f"{tiny_vlm} {tiny_llama} --device cuda")
    assert vlm.gpu_memory_reserved == weight_bytes(tiny_llama) + 2 * GIB
    assert llama.gpu_memory_reserved == weight_bytes(tiny_vlm) + 4 * GIB
    assert vlm.kv_cache_share + llama.kv_cache_share == pytest.approx(1)
    assert vlm.kv_cache_share / llama.kv_cache_share == pytest.approx(weight_bytes(tiny_vlm) / weight_bytes(tiny_llama))

    def beside(**entry):
        vlm, _ = settings_of(config(tiny_vlm, {"model": tiny_llama, **entry}))
        return vlm.gpu_memory_utilization, vlm.gpu_memory_reserved, vlm.kv_cache_share

    assert beside(device="cuda:1") == beside(device="cpu") == (0.9, 0, 1)
    assert beside(gpu_memory_utilization=0.2) == (0.7, 0, 1)
    assert beside(kv_cache_memory="1GiB") == (0.9, weight_bytes(tiny_llama) + 3 * GIB, 1)
    with pytest.raises(StartupError, match="leave none of --gpu-memory-utilization"):
        beside(gpu_memory_utilization=0.9)


def test_a_model_with_ranks_shares_each_of_its_cards(config, tiny_vlm, tiny_llama):
    first, *_ = planned(tiny_vlm, "--device cpu -tp 6")["devices"]
    ranks = {"model": tiny_vlm, "tensor-parallel-size": 6}

    def beside(**entry):
        return settings_of(config(ranks | entry, {"model": tiny_llama, "device": "cuda:5"}))

    vlm, llama = beside()
    assert vlm.gpu_memory_reserved == weight_bytes(tiny_llama) + 2 * GIB
    assert llama.gpu_memory_reserved - 3 * GIB == pytest.approx(first["decoder_weight_bytes"], rel=0.1)
    assert vlm.kv_cache_share + llama.kv_cache_share == pytest.approx(1)
    _, beside_encoder = beside(encoder_device="cuda:5")
    assert beside_encoder.gpu_memory_reserved == llama.gpu_memory_reserved + first["tower_weight_bytes"] + 2 * GIB
    assert beside(gpu_memory_utilization=0.5)[1].gpu_memory_utilization == 0.4
    assert beside(**{"tensor-parallel-size": 2})[1].gpu_memory_reserved == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "gemma4-moe", "qwen3.5-moe"])
def test_what_every_rank_holds_whole_is_reserved(config, tiny, tiny_llama, family):
    first, _ = planned(tiny(family), "--device cpu -tp 2")["devices"]
    ranks = {"model": tiny(family), "tensor-parallel-size": 2}
    _, llama = settings_of(config(ranks, {"model": tiny_llama, "device": "cuda:1"}))
    assert 0.99 < (llama.gpu_memory_reserved - 3 * GIB) / first["decoder_weight_bytes"] < 1.15


def test_quantized_weights_are_not_counted_as_widened(tiny_vlm, tiny_llama, tmp_path):
    folder, _ = quantize(tiny_llama, tmp_path, "awq")
    plan = planned(folder, "--gpu H100 --dtype float32")
    vlm, _ = settings_of(f"{tiny_vlm} {folder} --dtype float32")
    assert 1 <= (vlm.gpu_memory_reserved - 2 * GIB) / plan["decoder_weight_bytes"] < 1.4


def test_adapters_are_reserved_too(config, tiny_vlm, tiny_llama, tmp_path):
    modules = f"tuned={write_adapter(tiny_vlm, tmp_path / 'tuned', part='both')}"
    _, llama = settings_of(config({"model": tiny_vlm, "lora-modules": modules}, tiny_llama))
    adapter_bytes = planned(tiny_vlm, f"--gpu H100 --prompt-tokens 9 --lora-modules {modules}")["adapter_bytes"]
    assert adapter_bytes and llama.gpu_memory_reserved == weight_bytes(tiny_vlm) + adapter_bytes + 4 * GIB


def test_the_caches_of_two_models_fit_in_the_share(tiny_vlm, tiny_llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="card"))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: GIB)
    vlm, llama = settings_of(f"{tiny_vlm} {tiny_llama} --gpu-memory-utilization 0.5")
    caches = sizing._left_on_gpu("cuda", vlm, {"card": GIB}) + sizing._left_on_gpu("cuda", llama, {})
    assert 39 * GIB < caches + 3 * (GIB + sizing.CUDA_CONTEXT_BYTES) <= 40 * GIB


@pytest.mark.slow
def test_a_chat_model_and_whisper_behind_one_port(tiny, tiny_vlm, monkeypatch):
    (port,) = free_ports(1)
    monkeypatch.setenv("TRIPTYCH_MAX_MODEL_LEN", "900")  # More than Whisper has.
    command = [*TRIPTYCH, "serve", "--trust-remote-code", tiny_vlm, tiny("whisper"), "--port", port]
    command += ["--served-model-name", "eye", "ear", "--override-generation-config", '{"num_beams": 2}']
    with (
        started(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as serve,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):

        def transcribe():
            return http.post("/v1/audio/transcriptions", files={"file": wav(sound(0, 1))})

        wait_for(lambda: is_healthy(port), serve)
        assert {model["id"] for model in http.get("/v1/models").json()["data"]} == {"eye", "ear"}
        assert http.post(CHAT, json=body(noise(0))).json()["model"] == "eye"
        assert http.post(CHAT, json=body("a", model="ear")).status_code == 400
        assert transcribe().status_code == 200
        assert set(re.findall(r'model_name="(\w+)"', http.get("/metrics").text)) == {"eye", "ear"}

        children = serve.children()
        _, whisper = sorted((each for each in children if each.cmdline()[-1] == "llm"), key=lambda p: p.create_time())
        whisper.kill()
        assert http.post(CHAT, json=body("a")).status_code == 200
        wait_for(lambda: transcribe().status_code == 200, serve)
        serve.terminate()
        usage_log, log = serve.communicate(timeout=60)
    assert serve.returncode == 0 and len(children) == 5 and all(map(is_gone, children))
    assert {"eye", "ear"} <= {json.loads(line)["model"] for line in usage_log.splitlines()}
    assert log.count("--trust-remote-code") == log.count("num_beams") == 1
    assert "[eye] serving the decoder" in log and "the llm service of ear was killed by SIGKILL" in log
