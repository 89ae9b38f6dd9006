"""--api-key-file: what it may hold, and how a service follows it."""

import logging

import pytest

from triptych_cli import flags, main
from triptych_common.errors import InvalidApiKey, StartupError
from triptych_common.rpc.key_file import read_key_file
from triptych_common.rpc.keys import KeyRing
from triptych_common.rpc.tenants import scoped_salt
from triptych_common.settings import GatewaySettings

FILE = "# Ours\nMüller & Co: secret-1\nglobex:\n  - secret-2\n  - 'secret-3'\n"


def tenant_of(ring, key):
    try:
        return ring.client(f"Bearer {key}").tenant
    except InvalidApiKey:
        return None


def settle(ring):
    ring.poll()
    ring.poll()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys.yaml").write_text("acme: secret-old\n")
    return tmp_path / "keys.yaml"


@pytest.mark.parametrize(
    "content",
    [
        FILE.encode(),
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        f"---\n\n{FILE.rstrip()}".replace(": ", ":\t").replace("\n", "  \n").encode(),
        '{"Müller & Co": "secret-1 ", "globex": ["secret-2", "secret-3", "secret-3"], "gone": []}'.encode(),
    ],
    ids=["plain", "BOM", "Windows", "loose", "JSON"],
)
def test_files_as_people_save_them(content):
    assert read_key_file(content) == {"secret-1": "Müller & Co", "secret-2": "globex", "secret-3": "globex"}


def test_names_and_keys_stay_as_they_are_written():
    content = b"007: 0123\nno: [1e3, 1.10, true, 12:30, 2027-01-02]"
    assert read_key_file(content) == {"0123": "007"} | dict.fromkeys(
        ("1e3", "1.10", "true", "12:30", "2027-01-02"), "no"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "NAME: KEY"),
        ("acme:secret", "a space after the colon"),
        ("- secret", "NAME: KEY"),
        ("a: k\nb: 'secret", "not valid YAML at line"),
        ("a: *secret", "not valid YAML at line 1"),
        ("a:\n\t- secret", "not tabs"),
        ("a: k\nsecret:", "line 2: the key is missing"),
        ("a: null", "the key is missing"),
        ("a: !secret", "put it in quotes"),
        ("a: secret, secret2", "write several as"),
        ("a: “secret”", "printable ASCII"),
        ("a: {key: secret}", "expected a key or a list"),
        ("a: secret\nb: [k, secret]", "line 2: an earlier tenant has the same key"),
        ("a: secret\na: k", "line 2: the name is there twice"),
        ("key-1: secret", "key-N"),
        ('"a\\nb": secret', "printable characters"),
        ('"": secret', "printable characters"),
        *((f"a: secret-{use}", "also given as") for use in ("flag", "peer", "trusted")),
    ],
)
def test_a_bad_file_stops_the_start_and_no_key_is_quoted(content, cause, path):
    path.write_text(content, encoding="utf-8")
    others = {"api_key": ("secret-flag",), "peer_api_key": ("secret-peer",), "trusted_peer_key": ("secret-trusted",)}
    with pytest.raises(StartupError, match=cause) as failure:
        KeyRing(GatewaySettings(api_key_file=str(path), **others))
    assert "secret" not in str(failure.value).replace(str(path), "")


def test_no_client_may_hold_the_trusted_key():
    with pytest.raises(StartupError, match="must differ"):
        KeyRing(GatewaySettings(api_key=("a", "b"), trusted_peer_key=("b",)))


def test_an_empty_flag_does_not_open_the_server(tmp_path):
    (tmp_path / "config.yaml").write_text("api-key-file:\n")
    for words in (["--api-key-file", ""], ["--config", str(tmp_path / "config.yaml")]):
        with pytest.raises(StartupError, match="expected a file"):
            flags.read_launch(main.parse(["serve", *words]))


def test_a_change_counts_once_the_file_stands_still(path):
    ring = KeyRing(GatewaySettings(api_key_file=str(path), api_key=("one", "two")))
    path.write_text("acme: secret-n")
    ring.poll()
    assert (tenant_of(ring, "secret-old"), tenant_of(ring, "secret-n")) == ("acme", None)
    path.write_text("acme: secret-new\n")
    settle(ring)
    assert [tenant_of(ring, key) for key in ("secret-old", "secret-new", "two")] == [None, "acme", "key-2"]


def test_a_file_that_goes_bad_keeps_the_keys_and_says_why_once(path, caplog):
    ring = KeyRing(GatewaySettings(api_key_file=str(path)))
    for damage in (lambda: path.write_text("acme: 'secret-n"), lambda: path.write_text(""), path.unlink):
        damage()
        settle(ring)
        settle(ring)
        assert (tenant_of(ring, "secret-old"), tenant_of(ring, "")) == ("acme", None)
    assert [record.levelno for record in caplog.records] == [logging.ERROR] * 3 and "secret" not in caplog.text
    path.write_text("{}")
    settle(ring)
    assert tenant_of(ring, "secret-old") is None and not ring.is_empty


def test_kubernetes_swaps_a_link_on_the_way_to_the_file(tmp_path):
    for version in "12":
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys.yaml").write_text(f"acme: secret-{version}")
    (tmp_path / "..data").symlink_to("1")
    (tmp_path / "keys.yaml").symlink_to("..data/keys.yaml")
    ring = KeyRing(GatewaySettings(api_key_file=str(tmp_path / "keys.yaml")))
    (tmp_path / "..data_tmp").symlink_to("2")
    (tmp_path / "..data_tmp").rename(tmp_path / "..data")
    settle(ring)
    assert (tenant_of(ring, "secret-1"), tenant_of(ring, "secret-2")) == (None, "acme")


def test_no_salt_that_a_client_can_send_is_another_tenants():
    salts = ["", "b", "\0b", "a\0b", scoped_salt("a", ""), scoped_salt("a", "b")]
    scoped = [scoped_salt(tenant, salt) for tenant in ("key-1", "a", "ab") for salt in salts]
    assert len(set(scoped)) == len(scoped)
    assert [scoped_salt(tenant, "b") for tenant in ("", "key-1", "key-22")] == ["b"] * 3
