"""Which torch the Dockerfile's targets get. Their pip steps run in a new environment, on wheels that hold nothing."""

import os
import re
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pip
import pytest

from support.pictures import ROOT
from support.processes import run

TEXT = re.sub(r"(?m)^#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text())
STAGES = dict(re.findall(r"(?ms)^FROM \S+ AS (\w+)\n(.*?)(?=^FROM|\Z)", TEXT))
(TORCH,) = re.findall(r"(?m)^torch==(\S+)", (ROOT / "constraints.txt").read_text())


def write_wheel(folder, name, version, *requirements):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += (f"Requires-Dist: {each}" for each in requirements)
    with zipfile.ZipFile(path, "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def index_of(folder, version, *requirements):
    """The URL of an index that has only that torch."""
    wheel = write_wheel(folder / "torch", "torch", version, *requirements)
    wheel.with_name("index.html").write_text(f'<!DOCTYPE html><a href="{wheel.name}">{wheel.name}</a>')
    return folder.as_uri()


def installed_torch(target, root, **variables):
    """Runs a target's pip steps with `root` for /, and gives torch's version, or None if one fails.

    pip's own index has the default build, as PyPI does. `variables` are build arguments or the base image's.
    """
    write_wheel(root / "dist", "triptych", "1", "torch")
    (root / "wheels").mkdir(exist_ok=True)
    (root / "wheels" / "constraints.txt").write_text((ROOT / "constraints.txt").read_text())
    venv.create(root / "env", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": root / "env"}))
    (site / "pip").symlink_to(Path(pip.__file__).parent)
    environment = {"PATH": os.defpath, "PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    environment |= {"PIP_INDEX_URL": index_of(root / "pypi", TORCH), "PIP_NO_CACHE_DIR": "1"}
    environment |= dict(re.findall(r"(?m)^ARG (\w+)=(\S+)", STAGES[target])) | variables
    for step in re.findall(r"(?m)^RUN (pip .*)", STAGES[target]):
        local = re.sub(r" /(wheels|dist)\b", rf" {root}/\1", step)
        script = f'pip() {{ {root}/env/bin/{Path(sys.executable).name} -m pip "$@"; }}; {local}'
        if run(["sh", "-c", script], env=environment).returncode:
            return None
    (info,) = site.glob("torch-*.dist-info")
    return info.stem.removeprefix("torch-")


def test_a_plain_build_is_for_cards_and_only_it_has_a_compiler():
    assert list(STAGES)[-1] == "cuda"
    assert [name for name, stage in STAGES.items() if "gcc" in stage] == ["cuda"]
    assert re.search(r"(?m)^ARG TORCH_INDEX_URL=\S+/cpu$", STAGES["cpu"])
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in STAGES["cuda"]
    assert all(STAGES[target].strip().endswith("USER 1000") for target in ("cpu", "cuda"))


def test_the_classic_builder_knows_every_instruction():
    assert not re.search(r"(?m)^(RUN --|COPY --(?!from=))|<<", TEXT)


@pytest.mark.slow
@pytest.mark.parametrize("target, build", [("cpu", "+cpu"), ("cuda", "+cu126"), ("cuda", "")])
def test_torch_is_the_chosen_indexs(target, build, tmp_path):
    chosen = {"TORCH_INDEX_URL": index_of(tmp_path / "chosen", TORCH + build)} if build else {}
    assert installed_torch(target, tmp_path, **chosen) == TORCH + build


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("folder", ["wheels", "of-the-base-image"])
def test_a_folder_of_wheels_is_enough(target, folder, tmp_path):
    write_wheel(tmp_path / folder, "torch", f"{TORCH}+cpu")
    links = {} if folder == "wheels" else {"PIP_FIND_LINKS": str(tmp_path / folder)}
    assert installed_torch(target, tmp_path, PIP_NO_INDEX="1", **links) == f"{TORCH}+cpu"


@pytest.mark.slow
def test_the_build_fails_before_it_would_take_another_torch(tmp_path):
    """Unless it is pinned, pip gives up a torch whose requirement is missing for the one on its own index."""
    chosen = index_of(tmp_path / "chosen", f"{TORCH}+cpu", "missing")
    assert installed_torch("cpu", tmp_path, TORCH_INDEX_URL=chosen) is None
