"""vLLM's launch lines and config files."""

import json
import re
import shlex

import pytest

from support.processes import TRIPTYCH, free_ports, run
from support.rest import running_gateway
from triptych_cli import flags, lineup, main
from triptych_cli.flags import vllm
from triptych_cli.flags.vllm.rules import Takes
from triptych_common.errors import StartupError
from triptych_common.settings import GatewaySettings, LlmSettings
from triptych_common.settings.speculation import NgramConfig


def launch(line):
    return flags.read_launch(main.parse(shlex.split(line)))


def settings(line, kind=LlmSettings):
    return flags.build(kind, launch(line).texts)


def fault(line):
    with pytest.raises(StartupError) as caught:
        launch(line)
    return str(caught.value)


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return f"--config {tmp_path / 'c.yaml'}"

    return write


@pytest.mark.parametrize(
    ("line", "ignored", "expected"),
    [
        (
            """Qwen/Qwen2.5-VL-7B-Instruct --port 8000 --host 0.0.0.0 --dtype bfloat16 --enable-auto-tool-choice
            --tool-call-parser hermes --limit-mm-per-prompt image=5,video=5""",
            "--enable-auto-tool-choice",
            {"limit_mm_per_prompt": {"image": 5, "video": 5}, "tool_call_parser": "hermes"},
        ),
        (
            """Qwen/Qwen3-VL-8B-Instruct --mm-encoder-tp-mode data --async-scheduling --mm-processor-cache-gb 0 -tp 1
            --media-io-kwargs '{"video": {"num_frames": -1}}' --limit-mm-per-prompt.video 0 --max-model-len 128k""",
            "--mm-encoder-tp-mode --mm-processor-cache-gb",
            {"media_io_kwargs": {"video": {"num_frames": -1}}, "max_model_len": 128_000},
        ),
        (
            "meta-llama/Llama-3.2-11B-Vision-Instruct --enforce-eager --max_num_seqs 16 --disable_log_requests",
            "--disable-log-requests",
            {"enforce_eager": True, "max_num_seqs": 16},
        ),
        ("m --kv-cache-dtype fp8_e4m3 --calculate-kv-scales", "--calculate-kv-scales", {"kv_cache_dtype": "fp8"}),
        (
            """--model openai/whisper-large-v3 --task transcription --kv-cache-dtype=auto --max-model-len -1
            --swap-space 4 --speculative-config.method ngram""",
            "--task --swap-space",
            {"model": "openai/whisper-large-v3", "max_model_len": None, "speculative_config": {"method": "ngram"}},
        ),
        (
            """--trust-remote-code a/b --tokenizer a/b -O3 -cc.cudagraph_mode=NONE -pp 1 --no-headless
            --gpu-memory-util .5""",
            "--trust-remote-code --tokenizer --compilation-config --pipeline-parallel-size",
            {"model": "a/b", "gpu_memory_utilization": 0.5},
        ),
        (
            """m --rope-scaling '{"rope_type": "yarn", "factor": 4.0}' --hf-overrides '{"a": 1}' --language-model-only
            --kv-cache-memory-bytes 2G --max-model-len auto --seed 0 --hf-token""",
            "",
            {
                "hf_overrides": {"a": 1, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
                "limit_mm_per_prompt": {"image": 0, "audio": 0, "video": 0},
                "kv_cache_memory": 2 << 30,
                "seed": 0,
            },
        ),
    ],
)
def test_a_line_from_a_model_card(line, ignored, expected):
    assert [re.match(r"ignoring (\S+):", each)[1] for each in launch(f"serve {line}").warnings] == ignored.split()
    assert vars(settings(f"serve {line}")).items() >= expected.items()


@pytest.mark.parametrize(
    ("line", "expected", "warning"),
    [
        ("""-sc '{"method": "ngram", "num_speculative_tokens": 4}'""", (4, 3, 8), ""),
        ("""--speculative-config '{"model": "ngram", "prompt_lookup_max": 2}' --spec-tokens 7""", (7, 2, 2), ""),
        ("--speculative-model [ngram] --ngram-prompt-lookup-min 1 --ngram-prompt-lookup-max 4", (5, 1, 4), ""),
        ("--spec-method ngram -sc.prompt_lookup_min 9 -sc.enforce_eager true", (5, 9, 9), "ignores enforce_eager"),
        ("""-sc '{"method": "eagle", "model": "a/b", "num_speculative_tokens": 0}'""", None, "the only method is"),
        ("--speculative-model a/b --num-speculative-tokens 5", None, "the only method is"),
        ("-sc {}", None, ""),
    ],
)
def test_each_way_to_ask_for_speculation(line, expected, warning):
    assert NgramConfig.of(settings(f"serve m {line}").speculative_config) == expected
    assert [warning in each for each in launch(f"serve m {line}").warnings] == [True] * bool(warning)


def test_speculation_in_a_config_file(config):
    file = config("speculative_config:\n  method: ngram\n  num_speculative_tokens: 3\n  prompt_lookup_max: 4\n")
    assert NgramConfig.of(settings(f"serve m {file} -sc.prompt_lookup_min 2").speculative_config) == (3, 2, 4)
    assert "prompt_lookup_min must be at most prompt_lookup_max" in fault(f"serve m {file} -sc.prompt_lookup_min 5")
    assert "num_speculative_tokens must be a whole number from 1" in fault(f"serve m {file} --spec-tokens 0")


def test_no_ignored_flag_swallows_the_model_or_gives_its_value_as_one():
    vocabulary = main.parse(["serve"]).vocabulary
    values = {Takes.NOTHING: [], Takes.ONE: ["x/y"], Takes.MANY: ["1", "2"]}
    for name, rule in vllm.RULES.items():
        words = [flags.flag(name), *values[rule.takes], "maker/model"]
        line, left = flags.command_line.read_command_line(words, vocabulary, ())
        assert (left, line.faults, [given.name for given in line.flags]) == (["maker/model"], [], [name])
    also_settings = (vllm.RULES.keys() | vllm.SYNONYMS.keys()) & {field.name for field in lineup.SERVER_FIELDS}
    assert also_settings == {"tool_call_parser", "reasoning_parser", "kv_cache_dtype"}  # Only the LLM reads them.
    assert all(vocabulary.has(name) for name in vllm.SHORT.values())


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("-dp 2", "--data-parallel-size can only be 1: start replicas"),
        ("-tp 0", "expected a whole number from 1"),
        ("--kv-cache-dtype fp8_e5m2", "expected one of auto, float16, bfloat16, fp8"),
        ("--prompt-adapters a=b c=d", "only LoRA adapters"),
        ("--tokenizer other/model", "the model's own folder"),
        ("--ssl-cert-reqs 2", "can only be 0"),
        ("--middleware auth.check", "no plugin"),
        ("""--structured-outputs-config '{"backend": "auto", "disable_any_whitespace": true}'""", "would differ"),
        ("--root-path http://host/llm", "expected the path of a URL"),
        ("--generation-config nowhere", "a folder that holds"),
        ("--override-generation-config.temperature hot", "temperature must be a number"),
    ],
)
def test_a_flag_that_would_change_answers_or_security_is_refused(option, reason):
    assert reason in fault(f"serve m {option}")


def test_one_message_names_every_bad_flag_before_the_model_is_looked_for(config):
    line = f"serve ./absent --bogus 1 -dp 2 --swap-space 4 --port x --ssl-certfile no.pem {config('max-num-seq: 0')}"
    result = run([*TRIPTYCH, *shlex.split(line)])
    first, *lines = result.stderr.splitlines()
    assert (result.returncode, first) == (2, "triptych: 5 flags cannot be used:")
    for name in ("--bogus", "--data-parallel-size", "--port", "--ssl-certfile", "c.yaml: max-num-seq"):
        assert sum(name in each for each in lines) == 1


@pytest.mark.parametrize("line", ["gateway", "serve m --served-model-name x"])
def test_a_flag_and_its_value_in_one_argument_are_refused_without_the_value(line):
    assert fault(f"{line} '--api-key secret'") == "--api-key and its value must be separate arguments"


def test_a_missing_file_is_a_bad_value_and_exits_with_1():
    result = run([*TRIPTYCH, "serve", "./absent", "--ssl-certfile", "no.pem"])
    assert (result.returncode, result.stderr) == (1, "triptych: --ssl-certfile 'no.pem': no such file or folder\n")


@pytest.mark.parametrize(("written", "meant"), [("llm", "/llm"), ("/a/b/", "/a/b"), ("/", ""), ("''", "")])
def test_the_root_path_is_normalised(written, meant):
    assert settings(f"gateway --root-path {written}", GatewaySettings).root_path == meant


async def test_the_docs_can_be_turned_off():
    async with running_gateway(f"127.0.0.1:{free_ports(1)[0]}", disable_fastapi_docs=True) as http:
        assert [(await http.get(path)).status_code for path in ("/docs", "/openapi.json", "/")] == [404, 404, 200]


def test_vllms_key_variable_still_guards_the_server(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "old")
    assert settings("serve").api_key == ("old",)
    assert settings("serve --api-key new").api_key == ("new",)


FILE = """# A comment.
model: a/b
max-model-len: 8K
max_num_seqs: 4
revision: 1.10
api-key: [0123, k2]
enable-prefix-caching: false
trust-remote-code: true
chat-template:
limit-mm-per-prompt: {image: 2, video: 1}
mm-processor-kwargs: '{"max_pixels": 9}'
"""


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_a_config_file_as_any_editor_saves_it(config, newline, encoding):
    assert settings(f"serve {config(FILE.replace(chr(10), newline), encoding)}") == LlmSettings(
        model="a/b",
        max_model_len=8192,
        max_num_seqs=4,
        revision="1.10",
        api_key=("0123", "k2"),
        enable_prefix_caching=False,
        limit_mm_per_prompt={"image": 2, "video": 1},
        mm_processor_kwargs={"max_pixels": 9},
    )


@pytest.mark.parametrize(
    "text",
    [
        "max-model-len:\t32_768\t# Tokens.\nhf-token: false\nhf-overrides: {rope_theta: 1.0e6, rms_norm_eps: 1e-5}\t",
        json.dumps({"max_model_len": 32768, "hf_overrides": {"rope_theta": 1e6, "rms_norm_eps": 1e-5}}, indent="\t"),
    ],
    ids=["yaml", "json"],
)
def test_tabs_and_numbers_as_people_write_them(config, text):
    overrides = {"rope_theta": 1e6, "rms_norm_eps": 1e-5}
    assert settings(f"serve {config(text)}") == LlmSettings(max_model_len=32768, hf_overrides=overrides)


def test_the_command_line_beats_the_file_which_beats_the_variables(config, monkeypatch):
    for name in ("SEED", "MAX_NUM_SEQS", "MAX_MODEL_LEN"):
        monkeypatch.setenv(f"TRIPTYCH_{name}", "7")
    file = config(FILE + "tensor-parallel-size: 8")
    llm = settings(f"serve c/d --max-model-len auto --api-key k3 --limit-mm-per-prompt.video 0 -tp 1 {file}")
    assert (llm.model, llm.max_model_len, llm.max_num_seqs, llm.seed, llm.api_key) == ("c/d", None, 4, 7, ("k3",))
    assert llm.limit_mm_per_prompt == {"image": 2, "video": 0}


def test_gpu_names_a_card_for_plan_and_is_still_short_for_a_servers_share(config):
    for line in ("--gpu 0.8", "--gpu=.8", config("gpu: 0.8")):
        assert settings(f"serve {line}").gpu_memory_utilization == 0.8
    assert settings(f"serve {config('gpu: H100')}").gpu_memory_utilization == 0.9
    assert "has no flag --gpu" in fault("serve --gpu H100")


def test_plan_and_the_servers_share_a_file(config, tiny_llama, capsys, monkeypatch):
    file = config(f"model: {tiny_llama}\nport: 9\ngpu-memory: 8GiB\nhf-overrides: {{max_position_embeddings: 2000}}")
    assert settings(f"gateway {file}", GatewaySettings).port == 9
    monkeypatch.setattr(main.plan, "configure_process", lambda *_: None)
    main.plan.run(main.parse(shlex.split(f"plan --json {file}")))
    assert json.loads(capsys.readouterr().out)["max_model_len"] == 2000
    assert "a whole number" in fault(f"plan {config('tensor-parallel-size: 0')}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- port", "must be a mapping"),
        ("port: 1\napi-key: 'secret", "not valid YAML at line 2"),
        ("port: 1\napi-key: *secret", "not valid YAML at line 2"),
        ("api-key=secret: 1", "api-key: expected `api-key: VALUE`"),
        ("api-key:", "api-key: expected a key"),
        ("api-key: {name: secret}", "api-key: expected a value or a list"),
        ("config: other.yaml", "cannot name another"),
        ("models: [{seed: 1}]", "names no `model`"),
        ("hf-overrides: !!python/name:os.system {}", "not valid YAML"),
        ("hf-overrides: &a {b: *a}", "recursive"),
        ("hf-overrides: " + "[" * 500 + "]" * 500, "nested too deeply"),
        ("hf-overrides: {2020-01-01: 1}", "hf-overrides: keys must be"),
        ("hf-overrides:\n\tvocab_size: 1", "indent with spaces, not tabs"),
        ("port: 1\n---\nport: 2", "expected a single document"),
        ("model: a\nmodels: [b]", "has both `model` and `models`"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_explained_without_its_keys(config, text, cause):
    message = fault(f"serve {config(text)}")
    assert cause in message and "secret" not in message


def test_a_missing_file():
    assert "absent.yaml cannot be read: No such file" in fault("serve --config absent.yaml")
