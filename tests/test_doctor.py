"""`meshccl doctor` passes a good set-up, and each of its checks finds a bad one."""

import contextlib
import io
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import meshccl
import namespaces
from meshccl import _build, _cli
from meshccl._doctor import gpus, install, limits, settings
from meshccl._loader import native
from support import build
from support.commands import TORCHRUN, python
from support.ranks import run_ranks

PATHS = ["group", "shared memory", "TCP"]


def run_doctor(*flags):
    """Its exit status and output. The host's name is an address, which needs no look-up."""
    with (
        mock.patch("sys.argv", ["meshccl", "doctor", *flags]),
        mock.patch("socket.gethostname", return_value="192.0.2.1"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            _cli.main()
        except SystemExit as stop:
            return stop.code, output.getvalue()
    return 0, output.getvalue()


def findings_in(status, output):
    report = json.loads(output)
    has_failed = any(finding["status"] == "failure" for finding in report["findings"])
    assert (status, report["ok"]) == (int(has_failed), not has_failed)
    for finding in report["findings"]:
        assert bool(finding["cure"]) == (finding["status"] in ("warning", "failure"))
    return report["findings"]


def prepare_and_run(_me, prepare, flags):
    if prepare:
        prepare()
    return run_doctor(*flags)


def doctor_output(*flags, prepare=None, **environment):
    """In a process of its own, which `prepare` may spoil."""
    return run_ranks(prepare_and_run, 1, prepare, flags, environment=environment, joins=False)[0]


def doctor(*flags, **options):
    return findings_in(*doctor_output("--json", *flags, **options))


def as_launched_rank(me, prepare, flags):
    os.environ.update(RANK=str(me.rank), LOCAL_RANK=str(me.rank))
    if prepare:
        prepare(me)
    return run_doctor("--json", *flags)


@pytest.fixture
def launch():
    """Starts ranks as torchrun does, with a store that outlives them, but in no time."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())

    def run(size, *flags, prepare=None, route="shm", **environment):
        environment = {
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": store.host,
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            **environment,
        }
        (status, output), *others = run_ranks(
            as_launched_rank,
            size,
            prepare,
            flags,
            route=route,
            environment=environment,
            joins=False,
        )
        assert others == [(status, "")] * (size - 1)
        return findings_in(status, output)

    return run


def only(findings, check):
    (finding,) = [finding for finding in findings if finding["check"] == check]
    return finding


def checks_with(status, findings):
    return list(dict.fromkeys(found["check"] for found in findings if found["status"] == status))


def assert_found(findings, check, status, words):
    """`words` is a pattern for the detail and then the cure."""
    texts = [
        f"{finding['detail']} {finding['cure']}"
        for finding in findings
        if (finding["check"], finding["status"]) == (check, status)
    ]
    assert any(re.search(words, text, re.DOTALL) for text in texts), findings


def as_json(findings):
    return [vars(finding) for finding in findings]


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


# The install.


def doctor_of_a_broken_install(folder, *program, **environment):
    environment = {**os.environ, "PYTHONPATH": str(folder), **environment}
    command = [sys.executable, *program, "doctor", "--json"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return findings_in(result.returncode, result.stdout)


@pytest.fixture
def unbuilt(tmp_path):
    """A folder with a copy of the package that has no binding."""
    ignored = shutil.ignore_patterns("_prebuilt", "__pycache__")
    shutil.copytree(Path(meshccl.__file__).parent, tmp_path / "meshccl", ignore=ignored)
    shutil.copytree(_build.SOURCES, tmp_path / "meshccl" / "csrc", dirs_exist_ok=True)
    return tmp_path


def test_it_reports_a_binding_that_cannot_be_built(unbuilt):
    environment = {"XDG_CACHE_HOME": str(unbuilt / "cache"), "CXX": "false"}
    findings = doctor_of_a_broken_install(unbuilt, "-m", "meshccl", **environment)
    assert only(findings, "torch")["status"] == "ok"
    assert_found(findings, "binding", "failure", "cmake failed")
    assert_found(findings, "compiler", "failure", r"`false` .* C\+\+20.* CXX")


def test_it_reports_a_binding_that_cannot_be_loaded(unbuilt):
    binding = unbuilt / "cache" / "meshccl" / _build.binding_name(build.TORCH)
    binding.parent.mkdir(parents=True)
    binding.write_bytes(b"cut short")
    script = Path(sysconfig.get_path("scripts")) / "meshccl"
    findings = doctor_of_a_broken_install(unbuilt, script, XDG_CACHE_HOME=str(unbuilt / "cache"))
    assert checks_with("failure", findings) == ["binding"]
    assert_found(findings, "binding", "failure", f"{re.escape(str(binding))}.* Delete that file")


def test_it_reports_a_torch_that_cannot_be_imported(unbuilt):
    (unbuilt / "torch.py").write_text("raise ImportError('libtorch.so is gone')")
    findings = doctor_of_a_broken_install(unbuilt, "-m", "meshccl")
    assert_found(findings, "torch", "failure", "libtorch.so is gone.*pip install")


def test_other_programs_get_the_error_of_a_broken_install(unbuilt, monkeypatch):
    (unbuilt / "torch.py").write_text("raise ImportError('libtorch.so is gone')")
    monkeypatch.setenv("PYTHONPATH", str(unbuilt))
    for program in [("-c", "import meshccl", "doctor"), ("-m", "meshccl", "topo")]:
        assert "ImportError: libtorch.so is gone" in python(*program, status=1)


def test_an_old_torch_fails(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    assert_found(as_json(install.check_install()), "torch", "failure", "2.11 or later.* 2.9.1")


def test_a_missing_compiler_is_a_warning_once_the_binding_is_built(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    assert_found(as_json(install.check_install()), "compiler", "warning", "before you change torch")


@pytest.mark.parametrize(
    ("driver", "built_for", "gpu", "status", "words"),
    [
        (None, None, None, "skipped", "no NVIDIA driver"),
        (12080, None, None, "warning", "CUDA 12.8, but torch was built without"),
        (12080, "13.0", "cuda", "failure", "Update the driver"),
        (13000, "13.0", None, "warning", "CUDA_VISIBLE_DEVICES"),
        (12040, "12.8", "cuda", "ok", "CUDA 12.4"),
    ],
)
def test_the_driver_must_suit_torch(monkeypatch, driver, built_for, gpu, status, words):
    monkeypatch.setattr(gpus, "_version_of", lambda *_: driver)
    monkeypatch.setattr(gpus, "gpu_type", lambda: gpu)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    assert_found(as_json(gpus.check_gpus()), "driver", status, words)


@pytest.mark.parametrize(
    ("nvcc", "status", "words"), [(None, "failure", "pip install"), ("nvcc", "ok", "on first use")]
)
def test_kernels_that_were_not_built_need_a_compiler(monkeypatch, nvcc, status, words):
    monkeypatch.setattr(gpus, "gpu_type", lambda: "cuda")
    monkeypatch.setattr(gpus, "find_built", lambda _: None)
    monkeypatch.setattr(gpus.Nvrtc, "find", lambda: None)
    monkeypatch.setattr(_build, "find_nvcc", lambda: nvcc)
    assert_found(as_json(gpus.check_gpus()), "kernels", status, words)


# The settings.


def test_every_bad_variable_is_named():
    findings = doctor(
        MESHCCL_TRANSPORT="rdma",
        MESHCCL_ALGO="rign",
        MESHCCL_REPRODUCABLE="1",
        MESHCL_DEBUG="info",
        MESHCCL_IFNAME="lo",
        MESHCCL_XYZ="1",
    )
    for words in [
        "MESHCCL_TRANSPORT is 'rdma'; choose one of auto, shm, tcp",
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


# The limits.


def lower(limit, value):
    resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))


def allow_few_descriptors():
    lower(resource.RLIMIT_NOFILE, 100)


def test_a_low_descriptor_limit_is_a_warning():
    findings = doctor(prepare=allow_few_descriptors)
    assert_found(findings, "descriptors", "warning", "may open 100,.*ulimit -n 136")


def check_with_little_address_space(_me):
    lower(resource.RLIMIT_AS, limits._bytes_mapped() + (100 << 20))
    return as_json([limits.check_memory(1)])


def test_a_low_limit_on_address_space_is_a_warning():
    (findings,) = run_ranks(check_with_little_address_space, 1, joins=False)
    assert_found(findings, "memory", "warning", "MiB more.*ulimit -v")


@pytest.mark.parametrize(
    ("cgroups", "limit"),
    [
        ("0::/job/step", "job/memory.max"),
        ("5:cpu:/other\n4:memory:/job/step", "memory/memory.limit_in_bytes"),
    ],
    ids=["version-2", "version-1"],
)
def test_a_low_limit_on_a_cgroup_above_is_a_warning(monkeypatch, tmp_path, cgroups, limit):
    files = {
        "proc/self/cgroup": cgroups,
        "sys/fs/cgroup/job/step/memory.max": "max",
        f"sys/fs/cgroup/{limit}": 1 << 30,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    assert limits.check_memory(2).status == "ok"
    assert_found(as_json([limits.check_memory(3)]), "memory", "warning", "only 1 GiB for 3")


def take_the_first_cpu(_me):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def take_a_cpu_each(me):
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[me.rank]])


def test_more_ranks_than_cores_is_a_warning(launch):
    assert_found(launch(2, prepare=take_the_first_cpu), "cores", "warning", "only 1 for 2")


def test_ranks_that_are_pinned_apart_have_enough_cores(launch):
    cores = native.usable_cores()
    if len(cores.allowed) < 2 or 0 < cores.quota < 2:
        pytest.skip("needs two cores")
    assert_found(launch(2, prepare=take_a_cpu_each), "cores", "ok", "2 for 2")


# The paths.


def set_rank_1_apart(me):
    if me.rank == 1:
        os.environ["MESHCCL_TRANSPORT"] = "tcp"


def test_ranks_with_different_settings_fail(launch):
    findings = launch(2, prepare=set_rank_1_apart)
    assert checks_with("failure", findings) == ["group"]
    assert_found(findings, "group", "failure", "rank 1 has .*=tcp.* give every rank the same")


def give_rank_1_a_wrong_interface(me):
    if me.rank == 1:
        os.environ["MESHCCL_SOCKET_IFNAME"] = "nosuch0"


def test_rank_0_reports_the_fault_of_another(launch):
    findings = launch(2, "--timeout=4", prepare=give_rank_1_a_wrong_interface)
    assert checks_with("failure", findings) == ["TCP"]
    assert [found["ranks"] for found in findings if "'nosuch0'" in found["detail"]] == [[1]]


def forbid_shared_memory():
    """It is a file, and so counts against this limit; the store's file is much smaller."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    lower(resource.RLIMIT_FSIZE, 64 << 10)


def test_shared_memory_that_cannot_be_made_fails():
    findings = doctor(prepare=forbid_shared_memory, MESHCCL_TRANSPORT="tcp")
    assert checks_with("failure", findings) == ["shared memory"]
    assert_found(findings, "shared memory", "failure", "size shared memory.*MESHCCL_TRANSPORT=tcp")


def spoil_all_reduce():
    all_reduce = dist.all_reduce

    def spoiling(tensor, *arguments, **options):
        all_reduce(tensor, *arguments, **options)
        tensor[-1] += dist.get_rank()

    dist.all_reduce = spoiling


def test_one_wrong_value_fails():
    findings = doctor(prepare=spoil_all_reduce)
    failures = [found for found in findings if found["status"] == "failure"]
    expected = [(check, "wrong values from all_reduce", [1]) for check in PATHS]
    assert [(found["check"], found["detail"], found["ranks"]) for found in failures] == expected


def crash_in_broadcast():
    dist.broadcast = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)


def test_a_crash_leaves_the_report_so_far():
    findings = doctor(prepare=crash_in_broadcast)
    assert only(findings, "binding")["status"] == "ok"
    assert_found(findings, "ranks", "failure", "SIGKILL")


def test_a_rank_that_never_starts_is_named(launch):
    findings = launch(1, "--timeout=1", WORLD_SIZE="2")
    assert only(findings, "binding")["ranks"] == [0]
    assert_found(findings, "ranks", "failure", "no word from rank 1 in 3 s")


def test_a_store_that_cannot_be_reached_fails(launch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        findings = launch(1, "--timeout=1", MASTER_PORT=str(deaf.getsockname()[1]))
    assert only(findings, "binding")["status"] == "ok"
    assert_found(findings, "store", "failure", "127.0.0.1.* MASTER_ADDR")


def as_rank_on_two_hosts(me, hosts):
    namespaces.enter(hosts[me.rank // 2])
    return as_launched_rank(me, None, [])


def doctor_on_two_hosts(interface):
    """Rank 0 serves the store, as it does under other launchers than torchrun."""
    environment = {
        "WORLD_SIZE": "3",
        "MASTER_ADDR": namespaces.ADDRESSES["ipv4"][0],
        "MASTER_PORT": "29500",
        "MESHCCL_SOCKET_IFNAME": interface,
    }
    try:
        with namespaces.two_hosts() as hosts:
            results = run_ranks(
                as_rank_on_two_hosts, 3, hosts, environment=environment, joins=False
            )
    except namespaces.UnavailableError as error:
        pytest.skip(str(error))
    return findings_in(*results[0])


def test_shared_memory_is_tried_within_each_host():
    findings = doctor_on_two_hosts(namespaces.INTERFACE)
    assert checks_with("failure", findings) == []
    shared = [found for found in findings if found["check"] == "shared memory"]
    assert [(found["status"], found["ranks"]) for found in shared] == [
        ("ok", [0, 1]),
        ("skipped", [2]),
    ]


def test_an_interface_that_does_not_join_the_hosts_fails():
    findings = doctor_on_two_hosts("lo")
    assert checks_with("failure", findings) == ["group", "TCP"]
    assert_found(
        findings, "TCP", "failure", f"SOCKET_IFNAME.*this one has lo.*{namespaces.INTERFACE}"
    )


def find_emulated_libraries(_me):
    version_of = gpus._version_of
    gpus._version_of = lambda _library, function: version_of(str(build.EMULATED_NCCL), function)
    gpus.find_built = lambda _name: build.EMULATED_DRIVER


def doctor_on_emulated_gpus(launch, route, **environment):
    options = {"prepare": find_emulated_libraries, "route": f"emulated-{route}"}
    return launch(2, "--timeout=60", **options, **environment)


def test_gpus_with_peer_memory_pass_and_nccl_is_tried_too(launch):
    findings = doctor_on_emulated_gpus(launch, "peer")
    assert_found(findings, "NCCL", "ok", r"^2\.\d+\.\d+")
    assert_found(findings, "CUDA", "ok", "path `peer`")
    assert_found(findings, "CUDA by NCCL", "ok", "path `nccl`")


@pytest.mark.parametrize(("path", "cure"), [("host", "ACS"), ("shared", "share a GPU")])
def test_a_slow_cuda_path_is_a_warning(launch, path, cure):
    findings = doctor_on_emulated_gpus(launch, path, EMULATED_GPU_FAULT="no_nccl,lost_peer_writes")
    assert_found(findings, "CUDA", "warning", f"path `{path}`.*{cure}")
    assert_found(findings, "NCCL", "warning", "none of 2.18 or later")


def test_a_gpu_that_cannot_be_used_fails(launch):
    findings = doctor_on_emulated_gpus(launch, "peer", EMULATED_GPU_FAULT="out_of_memory")
    assert checks_with("failure", findings) == ["CUDA"]
    assert_found(findings, "CUDA", "failure", "out of memory")
