"""The Compose files agree with the services. No Docker engine runs here."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys

import httpx
import pytest
import yaml

from support.pictures import ROOT, noise
from support.processes import TRIPTYCH, free_ports, is_healthy, run, started, wait_for
from support.rest import CHAT, body
from triptych_cli import flags, main
from triptych_common.settings import EncoderSettings, GatewaySettings, LlmSettings

ROLES = {"encoder": EncoderSettings, "llm": LlmSettings, "gateway": GatewaySettings}
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
ON_CARDS = yaml.safe_load((ROOT / "compose.gpu.yaml").read_text())["services"]
FURTHER_FLAGS = {
    "MODEL_ARGS": "--served-model-name one two",
    "ENCODER_ARGS": "--max-document-pages 7",
    "LLM_ARGS": """-tp 2 --limit-mm-per-prompt '{"image": 4}'""",
    "GATEWAY_ARGS": "--root-path /llm",
}


def interpolated(text, shell):
    return re.sub(r"\${(\w+):-([^}]*)}", lambda match: shell.get(match[1], match[2]), text)


def command_of(role, shell):
    return shlex.split(interpolated(SERVICES[role]["command"], shell))


@contextlib.contextmanager
def up(roles, shell):
    """Runs a process for each role, the gateway last. Compose's names become loopback, and its ports free ones."""
    containers = list(zip(roles, free_ports(len(roles)), strict=True))

    def localized(word, role, port):
        word = word.replace(f"127.0.0.1:{ROLES[role].port}", f"127.0.0.1:{port}")
        for name, kind in ROLES.items():
            word = word.replace(f"{name}:{kind.port}", ",".join(f"127.0.0.1:{p}" for n, p in containers if n == name))
        return sys.executable if word == "python" else word

    def passes_its_check(container):
        command = SERVICES[container[0]]["healthcheck"]["test"][1:]
        return run(localized(word, *container) for word in command).returncode == 0

    assert not any(map(passes_its_check, containers))
    with contextlib.ExitStack() as stack:
        processes = []
        for role, port in containers:
            variables = {name: interpolated(text, shell) for name, text in SERVICES[role]["environment"].items()}
            command = [*TRIPTYCH, *(localized(word, role, port) for word in command_of(role, shell))]
            environment = os.environ | variables | {"TRIPTYCH_PORT": str(port)}
            processes.append(stack.enter_context(started(command, env=environment)))
        wait_for(lambda: is_healthy(port), *processes)
        assert all(map(passes_its_check, containers))
        yield stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False))


@pytest.mark.slow
def test_two_encoders_and_a_key(tiny_vlm):
    with up(("encoder", *ROLES), {"TRIPTYCH_MODEL": str(tiny_vlm), "TRIPTYCH_API_KEY": "key"}) as http:
        reply = http.post(CHAT, json=body(noise(0)), headers={"Authorization": "Bearer key"})
        assert reply.json()["usage"]["prompt_tokens_details"]["image_tokens"] == 112
        assert len(http.get("/health").json()["encoder"]) == 2 and http.get("/v1/models").status_code == 401


@pytest.mark.slow
def test_a_model_that_takes_only_text(tiny_llama):
    with up(ROLES, {"TRIPTYCH_MODEL": str(tiny_llama), "MODEL_ARGS": "--served-model-name text"}) as http:
        assert http.post(CHAT, json=body("Hello")).json()["model"] == "text"


def test_further_flags_reach_their_services():
    encoder, llm, gateway = (
        flags.build(kind, flags.read_launch(main.parse(command_of(role, FURTHER_FLAGS))).texts)
        for role, kind in ROLES.items()
    )
    assert encoder.served_names == llm.served_names == ("one", "two")
    assert encoder.max_document_pages == 7 and gateway.root_path == "/llm"
    assert (llm.tensor_parallel_size, llm.limit_mm_per_prompt) == (2, {"image": 4})


def test_one_service_builds_the_image_of_all_and_cards_get_another():
    dockerfile = (ROOT / "Dockerfile").read_text()
    names = set()
    for services, target in ((SERVICES, "cpu"), (ON_CARDS, "cuda")):
        (builder,) = (role for role in ROLES if "build" in services[role])
        assert services[builder]["build"]["target"] == target and f" AS {target}\n" in dockerfile
        assert all(builder in SERVICES[role]["depends_on"] for role in ROLES if role != builder)
        (name,) = {services[role]["image"] for role in ROLES}
        names.add(name)
    assert len(names) == 2 and {SERVICES[role]["pull_policy"] for role in ROLES} == {"never"}


def test_only_the_gateway_is_published_and_mounted_files_exist():
    published = [name for name, service in SERVICES.items() if "ports" in service and "profiles" not in service]
    assert published == ["gateway"]
    assert all(port.startswith("127.0.0.1:") for service in SERVICES.values() for port in service.get("ports", ()))
    mounts = [volume.split(":")[0] for service in SERVICES.values() for volume in service.get("volumes", ())]
    files = [ROOT / mount for mount in mounts if mount.startswith("./")]
    assert files and all(file.is_file() for file in files)


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="no docker-compose")
def test_compose_itself_merges_the_files_and_splits_the_flags(tmp_path):
    shell = FURTHER_FLAGS | {"LLM_GPU": "1,2", "MODELS_DIR": str(tmp_path), "TORCH_INDEX_URL": "https://example.com"}
    command = [shutil.which("docker-compose"), "-f", "compose.yaml", "-f", "compose.gpu.yaml"]
    merged = run([*command, "config", "--format", "json"], cwd=ROOT, env=shell, check=True)
    services = json.loads(merged.stdout)["services"]
    llm = services["llm"]

    assert all(services[role]["command"] == command_of(role, shell) and services[role]["read_only"] for role in ROLES)
    assert services["encoder"]["build"]["args"] == {"TORCH_INDEX_URL": "https://example.com"}
    assert llm["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["1,2"]
    assert [(each["source"], each["read_only"]) for each in llm["volumes"] if each["target"] == "/models"] == [
        (str(tmp_path), True)
    ]
