"""`meshccl doctor` passes a good set-up, and reports it once."""

import re

from support.commands import TORCHRUN, python
from support.doctor import PATHS, checks_with, doctor, doctor_output, only


def test_a_good_set_up_passes():
    findings = doctor("--ranks=3", MESHCCL_ALGO="ring", MSCCL_XML_FILES="theirs.xml")
    assert checks_with("failure", findings) == []
    for check in ["torch", "binding", "compiler", "variables", "host name", *PATHS]:
        assert only(findings, check)["status"] == "ok"
        assert only(findings, check)["ranks"] == [0, 1, 2]


def test_it_reports_once_under_torchrun():
    output = python(*TORCHRUN, "--nproc-per-node=2", "-m", "meshccl", "doctor", "--timeout=60")
    for check in PATHS:
        assert len(re.findall(f"^ok +{check} +every collective is right", output, re.M)) == 1
    assert "\nFailures: 0. " in output


def test_the_text_has_the_problem_and_its_cure():
    status, output = doctor_output("--ranks=1", MESHCCL_ALGORITHM="ring")
    assert status == 1
    assert re.search(r"failure +variables +.* MESHCCL_ALGORITHM\n +-> .* MESHCCL_ALGO\?", output)
    assert re.search(r"skipped +TCP +there is no other rank", output)
    assert "\nFailures: 1. " in output
