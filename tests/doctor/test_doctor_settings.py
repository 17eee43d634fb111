"""`meshccl doctor` finds bad variables, files and names."""

import re
import socket

import pytest

from meshccl._doctor import settings
from support import build
from support.doctor import as_json, assert_found, checks_with, doctor


def test_every_bad_variable_is_named():
    findings = doctor(
        MESHCCL_TRANSPORT="udp",
        MESHCCL_ALGO="rign",
        MESHCCL_REPRODUCABLE="1",
        MESHCL_DEBUG="info",
        MESHCCL_IFNAME="lo",
        MESHCCL_XYZ="1",
    )
    for words in [
        "MESHCCL_TRANSPORT is 'udp'; choose one of auto, shm, tcp",
        "MESHCCL_ALGO: .*rign",
        "MESHCCL_REPRODUCABLE Did you mean MESHCCL_REPRODUCIBLE",
        "MESHCL_DEBUG Did you mean MESHCCL_DEBUG",
        "MESHCCL_IFNAME Did you mean MESHCCL_SOCKET_IFNAME",
        "MESHCCL_XYZ Choose among MESHCCL_ALGO",
    ]:
        assert_found(findings, "variables", "failure", words)
    assert checks_with("failure", findings) == ["variables", "group"]


def test_it_knows_the_variables_of_the_reference():
    reference = (build.ROOT / "docs" / "reference.md").read_text()
    assert set(settings.VARIABLES) == set(re.findall(r"^\| `(MESHCCL_\w+)`", reference, re.M))


@pytest.mark.parametrize(
    ("variable", "check", "status"),
    [
        ("MESHCCL_TOPO_FILE", "topology file", "failure"),
        ("NCCL_TOPO_FILE", "topology file", "warning"),
        ("MESHCCL_TUNING_FILE", "tuning file", "failure"),
    ],
)
def test_a_bad_file_is_named(tmp_path, variable, check, status):
    file = tmp_path / "bad.txt"
    file.write_text("neither XML nor JSON")
    findings = doctor("--ranks=1", **{variable: str(file)})
    assert_found(findings, check, status, f"{re.escape(str(file))}.*{variable}")


def test_a_wrong_interface_fails_tcp_alone():
    findings = doctor(NCCL_SOCKET_IFNAME="nosuch0")
    assert checks_with("failure", findings) == ["TCP"]
    assert_found(findings, "TCP", "failure", r"NCCL_SOCKET_IFNAME is 'nosuch0'.*this one has lo")


@pytest.mark.parametrize(
    ("name", "words"), [("localhost", "resolves to loopback"), ("a..b", "does not resolve")]
)
def test_a_host_name_that_others_cannot_use_is_a_warning(monkeypatch, name, words):
    monkeypatch.setattr(socket, "gethostname", lambda: name)
    assert_found(as_json([settings._check_host_name()]), "host name", "warning", words)
