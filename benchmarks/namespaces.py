"""Runs a Compose project's services as an engine would, on a machine that has none. It needs root, `ip` and `bwrap`.

Each service has its own host name, processes, mounts, IPC, network, environment and scheduling group, and a read-only
root. They find each other by name on a bridge, which is in a network namespace of its own.
"""

import contextlib
import graphlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

Service = Mapping[str, Any]  # As `docker compose config` gives it.

_POLL_S = 0.5


class Image(NamedTuple):
    """What stands in for the built image and its named volumes."""

    root: Path
    environment: Mapping[str, str]
    volumes: Mapping[str, Path]  # Any other starts empty.


def this_machine() -> Image:
    """This Python environment, with the models and compiled kernels that it already has."""
    environment = {
        "PATH": str(Path(sys.executable).parent),
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "XDG_CACHE_HOME": "/cache",
        "HF_HUB_OFFLINE": "1",
        "TRIPTYCH_HOST": "0.0.0.0",
    }
    return Image(Path("/"), environment, {"cache": Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")})


def read_services(file: Path) -> dict[str, Service]:
    """The services of a Compose file with the shell's variables, each after those that it depends on."""
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    services = json.loads(subprocess.check_output([*compose, "-f", file, "config", "--format", "json"]))["services"]
    order = graphlib.TopologicalSorter({name: service.get("depends_on", ()) for name, service in services.items()})
    return {name: services[name] for name in order.static_order()}


class Bridge(contextlib.ExitStack):
    """A private network, whose namespaces last as long as the block."""

    def __enter__(self) -> "Bridge":
        self._num_hosts = 1
        self._hub = self._new_namespace()
        self._ip(self._hub, "link add bridge type bridge", "address add 10.0.0.1/24 dev bridge", "link set bridge up")
        return self

    def on_host(self, command: Sequence[str]) -> list[str]:
        """The command, made to run where the engine's host would be."""
        return ["ip", "netns", "exec", self._hub, *command]

    def attach(self) -> tuple[str, str]:
        """A new namespace on the bridge, and its address."""
        self._num_hosts += 1
        namespace = self._new_namespace()
        address = f"10.0.0.{self._num_hosts}"
        port = f"port{self._num_hosts}"
        self._ip(self._hub, f"link add {port} up master bridge type veth peer name eth0 netns {namespace}")
        self._ip(namespace, f"address add {address}/24 dev eth0", "link set eth0 up")
        return namespace, address

    def _new_namespace(self) -> str:
        name = f"triptych-{os.getpid()}-{self._num_hosts}"
        subprocess.run(["ip", "netns", "add", name], check=True)
        self.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        self._ip(name, "link set lo up")
        return name

    @staticmethod
    def _ip(namespace: str, *commands: str) -> None:
        subprocess.run(["ip", "-netns", namespace, "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Container:
    """One service on the bridge. `hosts` is the file that it gets as /etc/hosts."""

    def __init__(self, name: str, service: Service, image: Image, bridge: Bridge, hosts: Path) -> None:
        self.name = name
        self.service = service
        namespace, self.address = bridge.attach()
        self._enter = [
            *("nsenter", f"--net=/run/netns/{namespace}", "bwrap", "--die-with-parent", "--clearenv"),
            *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup", "--hostname", name),
            *_mounts(service, image, hosts),
        ]
        for variable, value in {**image.environment, **service["environment"]}.items():
            self._enter += ["--setenv", variable, value]

    def is_healthy(self) -> bool:
        """Runs the service's own health check."""
        _, *command = self.service["healthcheck"]["test"]
        return subprocess.run([*self._enter, *command], stderr=subprocess.DEVNULL).returncode == 0

    @contextlib.contextmanager
    def running(self) -> Iterator[psutil.Popen]:
        """Starts the service, and waits until it is healthy."""
        with started([*self._enter, "triptych", *self.service["command"]]) as process:
            while not self.is_healthy():
                if process.poll() is not None:
                    sys.exit(f"{self.name} exited with {process.returncode}")
                time.sleep(_POLL_S)
            yield process


def _mounts(service: Service, image: Image, hosts: Path) -> list[str]:
    """bwrap's options for a service's files."""
    options = ["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
    for folder in image.root.iterdir():
        if folder.is_dir() and folder.name not in ("proc", "dev", "sys", "run"):
            options += ["--ro-bind", str(folder), f"/{folder.name}"]
    options += ["--ro-bind", str(hosts), "/etc/hosts"]
    for target in ("/dev/shm", *service.get("tmpfs", ())):
        options += ["--perms", "1777", "--tmpfs", target]
    for volume in service.get("volumes", ()):
        if source := volume["source"] if volume["type"] == "bind" else image.volumes.get(volume["source"]):
            options += ["--ro-bind" if volume.get("read_only") else "--bind", str(source), volume["target"]]
    return [*options, "--remount-ro", "/", "--chdir", "/"]


@contextlib.contextmanager
def started(command: Sequence[str]) -> Iterator[psutil.Popen]:
    """A process in a session of its own, which Linux's autogroups schedule as it does a container's cgroup."""
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


@contextlib.contextmanager
def up(services: Mapping[str, Service], image: Image, bridge: Bridge) -> Iterator[dict[str, Container]]:
    """Runs the services for the length of the block. Each starts when the one before it is healthy."""
    with tempfile.NamedTemporaryFile("w") as file, contextlib.ExitStack() as stack:
        hosts = Path(file.name)
        hosts.chmod(0o644)
        containers = {name: Container(name, service, image, bridge, hosts) for name, service in services.items()}
        lines = (f"{each.address} {each.name}\n" for each in containers.values())
        hosts.write_text("127.0.0.1 localhost\n" + "".join(lines))
        for container in containers.values():
            stack.enter_context(container.running())
        yield containers
