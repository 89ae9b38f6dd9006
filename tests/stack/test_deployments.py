"""The Kubernetes and monitoring files agree with the services. No cluster runs here."""

import re
import shutil

import pytest
import yaml

from support.pictures import ROOT, noise
from support.processes import free_ports, run
from support.rest import CHAT, body, running_gateway
from support.stack import running_llm
from triptych_cli import children, flags, lineup, main
from triptych_common.settings import EncoderSettings, GatewaySettings, LlmSettings
from triptych_llm.ranks.placement import check_placement, own_ranks

ROLES = {"encoder": EncoderSettings, "llm": LlmSettings, "gateway": GatewaySettings}
BASE = ROOT / "deploy" / "kubernetes" / "base"
GROUPS = BASE.with_name("leader-worker-set")
SINGLE = BASE.with_name("single-gpu")

needs_kubectl = pytest.mark.skipif(not shutil.which("kubectl"), reason="no kubectl")


def kustomized(variant):
    built = run(["kubectl", "kustomize", variant], check=True).stdout
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built)}


@pytest.mark.parametrize("role", ROLES)
def test_a_manifests_arguments_ports_and_probes(role, monkeypatch):
    objects = {
        (each["kind"], each["metadata"]["name"]): each
        for name in (f"{role}.yaml", "network-policy.yaml", "pod.yaml")
        for each in yaml.safe_load_all((BASE / name).read_text())
    }
    for literal in yaml.safe_load((BASE / "kustomization.yaml").read_text())["configMapGenerator"][0]["literals"]:
        monkeypatch.setenv(*literal.split("="))
    (container,) = objects["Deployment", role]["spec"]["template"]["spec"]["containers"]
    settings = flags.build(ROLES[role], flags.read_launch(main.parse(container["args"])).texts)
    shared = objects["Deployment", "any"]["spec"]["template"]

    assert container["args"][0] == role and container["ports"][0]["containerPort"] == settings.port
    assert objects["Service", role]["spec"]["ports"][0]["port"] == settings.port
    assert objects["NetworkPolicy", role]["spec"]["ingress"][0]["ports"] == [{"port": settings.port}]
    assert shared["metadata"]["annotations"]["prometheus.io/port"] == str(settings.metrics_port)
    drain_delay = settings.drain_delay if role == "gateway" else 0
    assert shared["spec"]["terminationGracePeriodSeconds"] > drain_delay + settings.drain_timeout
    if role != "gateway":
        probes = [container[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")]
        assert probes == [settings.health_port] * 3
    if called := {"gateway": "llm", "llm": "encoder"}.get(role):
        assert getattr(settings, called) == (f"{called}:{ROLES[called].port}",)


def test_a_leader_worker_sets_pods_are_the_machines_of_one_replica():
    lws, policy = yaml.safe_load_all((GROUPS / "llm.yaml").read_text())
    group = lws["spec"]["leaderWorkerTemplate"]
    for index, template in enumerate(("leaderTemplate", "workerTemplate")):
        pod = group[template]["spec"]
        (container,) = pod["containers"]
        given = {"LWS_GROUP_SIZE": group["size"], "LWS_WORKER_INDEX": index, "LWS_LEADER_ADDRESS": "leader"}
        words = [re.sub(r"\$\((\w+)\)", r"{\1}", word).format_map(given) for word in container["args"]]
        settings = flags.build(LlmSettings, flags.read_launch(main.parse([*words, "MODEL"])).texts)
        check_placement(settings)

        assert (settings.node_rank, settings.master_addr) == (index, "leader")
        assert len(own_ranks(settings)) == container["resources"]["limits"]["nvidia.com/gpu"]
        startup = container["startupProbe"]
        assert startup["grpc"]["port"] == settings.health_port
        assert startup["periodSeconds"] * startup["failureThreshold"] > settings.distributed_timeout_seconds
        assert pod["terminationGracePeriodSeconds"] > settings.drain_timeout
    assert list(policy["spec"]["podSelector"]["matchLabels"].values()) == [lws["metadata"]["name"]]


@needs_kubectl
def test_the_leader_worker_set_takes_the_place_of_the_llm_deployment():
    objects = kustomized(GROUPS)
    target = objects["HorizontalPodAutoscaler", "llm"]["spec"]["scaleTargetRef"]
    group = objects[target["kind"], target["name"]]["spec"]["leaderWorkerTemplate"]
    leader = group["leaderTemplate"]["metadata"]["labels"] | {"leaderworkerset.sigs.k8s.io/worker-index": "0"}

    assert ("Deployment", "llm") not in objects and ("Service", target["name"]) not in objects
    assert objects["Service", "llm"]["spec"]["selector"] == leader
    for template in ("leaderTemplate", "workerTemplate"):
        assert ("ConfigMap", group[template]["spec"]["containers"][0]["envFrom"][0]["configMapRef"]["name"]) in objects
    assert len(set(re.findall(r"image: (\S+)", yaml.safe_dump_all(objects.values())))) == 1


def test_the_single_cards_pod_runs_the_whole_stack_and_has_time_to_stop():
    (container,) = yaml.safe_load((SINGLE / "serve.yaml").read_text())["spec"]["template"]["spec"]["containers"]
    arguments = main.parse(container["args"])
    texts = flags.read_launch(arguments, lineup.faults).texts
    gateway = flags.build(GatewaySettings, texts)
    shared = yaml.safe_load((BASE / "pod.yaml").read_text())["spec"]["template"]["spec"]

    assert arguments.command == "serve" and flags.build(LlmSettings, texts).device == "cuda"
    assert shared["terminationGracePeriodSeconds"] > gateway.drain_delay + gateway.drain_timeout + children._EXIT_S


@needs_kubectl
def test_the_single_card_variant_never_needs_a_second_card():
    objects = kustomized(SINGLE)
    (deployment,) = (each["spec"] for (kind, _), each in objects.items() if kind == "Deployment")
    (container,) = deployment["template"]["spec"]["containers"]
    selectors = [each["spec"]["selector"] for (kind, _), each in objects.items() if kind == "Service"]

    assert (deployment["replicas"], container["resources"]["limits"]) == (1, {"nvidia.com/gpu": 1})
    assert deployment["strategy"] == {"type": "Recreate"}
    assert "HorizontalPodAutoscaler" not in {kind for kind, _ in objects}
    assert ("Service", "api") in objects
    assert all(selector == deployment["template"]["metadata"]["labels"] for selector in selectors)


async def test_the_dashboard_and_the_autoscalers_read_metrics_that_exist(tiny_vlm):
    ports = dict(zip(ROLES, free_ports(3), strict=True))
    async with (
        running_llm(tiny_vlm, {"metrics_port": ports["encoder"]}, metrics_port=ports["llm"]) as llm,
        running_gateway(llm.address, metrics_port=ports["gateway"]) as http,
    ):
        await http.post(CHAT, json=body(noise(0)))
        whole = (await http.get("/metrics")).text
        own = {role: (await http.get(f"http://127.0.0.1:{port}/metrics")).text for role, port in ports.items()}

    def names(text):
        return set(re.findall(r"triptych:\w+", text))

    charted = names((ROOT / "deploy" / "monitoring" / "dashboard.json").read_text())
    assert charted and charted <= names(whole)
    for role in ROLES:
        (queue,) = re.findall(r"metric: {name: triptych_(\w+)}", (BASE / f"{role}.yaml").read_text())
        assert [each for each, page in own.items() if f"triptych:{queue}" in names(page)] == [role]
        assert queue in (BASE.parent / "prometheus-adapter-values.yaml").read_text()
