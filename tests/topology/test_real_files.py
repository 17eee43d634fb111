"""Files from real machines give what the notes beside them say that a correct reader finds."""

import collections
import re

import pytest

from meshccl._topology import read_cluster
from meshccl._topology.report import report_of
from support.machines import (
    DGX1_LINKS,
    direct_links,
    kinds_above,
    node_of,
    parts_of,
    shared_file,
    span,
    switch_links,
)

NDV2 = "xml/azure-ndv2-8xv100.xml"
NDV4 = "xml/azure-ndv4-8xa100.xml"
NCV4 = "xml/azure-ncv4-4xa100-pcie.xml"
P4D = "xml/aws-p4d-8xa100.xml"
G5 = "xml/aws-g5-bus-ids-only.xml"
P5 = "xml/aws-p5-no-gpus-listed.xml"
OCI = "xml/oci-8xh100-full-dump.xml"
DGX1 = "smi/dgx1-8xv100-cube-mesh.txt"
PCIE = "smi/4xpcie-two-socket.txt"
PHB = "smi/phb-pair.txt"
PAIR = "smi/nvlink-pair.txt"
A100 = "smi/8xa100-nv12.txt"
H200 = "smi/8xh200-nv18-ansi.txt"

QUARTERS = [span(0, 23), span(24, 47), span(48, 71), span(72, 95)]
P4D_CPUS = [span(0, 23, 48, 71), span(24, 47, 72, 95)]
HALVES = [0, 0, 0, 0, 1, 1, 1, 1]

# Each node's CPUs, each GPU's node, the count of NICs, and whether there are NVLinks.
FACTS = {
    NDV2: ([span(0, 19), span(20, 39)], HALVES, 1, False),
    NDV4: (QUARTERS, [1, 1, 0, 0, 3, 3, 2, 2], 8, False),
    NCV4: (QUARTERS, [0, 1, 2, 3], 1, False),
    P4D: (P4D_CPUS, HALVES, 4, False),
    G5: ([[], []], [], 0, False),
    P5: ([[], []], [], 0, False),
    OCI: ([span(0, 55, 112, 167), span(56, 111, 168, 223)], HALVES, 8, True),
    DGX1: ([span(0, 19, 40, 59), span(20, 39, 60, 79)], HALVES, 4, True),
    PCIE: ([span(0, 31), span(32, 63)], [0, 0, 1, 1], 4, False),
    PHB: ([span(0, 23)], [0, 0], 2, False),
    PAIR: ([span(0, 23)], [0, 0], 0, True),
    A100: (P4D_CPUS, HALVES, 0, True),
    H200: ([span(0, 63, 128, 191), span(64, 127, 192, 255)], HALVES, 10, True),
}


def machine_in(name):
    return read_cluster(shared_file(name)).machine


def children_of_each(machine, kind):
    parts = machine.parts
    return [
        collections.Counter(child.kind.name for child in parts if child.parent == index)
        for index, part in enumerate(parts)
        if part.kind.name == kind
    ]


def nics_beside_each_gpu(machine):
    nics = parts_of(machine, "nic")
    gpus = parts_of(machine, "gpu")
    return [[nic.name for nic in nics if nic.parent == gpu.parent] for gpu in gpus]


@pytest.mark.parametrize("name", FACTS)
def test_the_report_has_every_gpu_nic_and_numa_node(name):
    cpus, node_of_gpu, nics, has_nvlinks = FACTS[name]
    report = report_of(read_cluster(shared_file(name)), None, None)
    numbers = [None] * len(cpus) if name in (DGX1, PAIR) else list(range(len(cpus)))
    assert [node["number"] for node in report["numa_nodes"]] == numbers
    assert [node["cpus"] for node in report["numa_nodes"]] == cpus
    assert [(gpu["number"], gpu["numa_node"], gpu["cpus"]) for gpu in report["gpus"]] == [
        (gpu, numbers[node], cpus[node]) for gpu, node in enumerate(node_of_gpu)
    ]
    assert len(report["nics"]) == nics
    assert bool(report["nvlinks"]) == has_nvlinks
    assert report["network"]["hosts"] == 1


@pytest.mark.parametrize("name", [DGX1, PCIE, PHB, PAIR, A100, H200])
def test_the_rebuilt_machine_gives_the_matrix_back(name):
    rows = re.findall(r"^(?:GPU|NIC|mlx5_)\d.*", shared_file(name).read_text(), re.MULTILINE)
    printed = [row.split()[1 : len(rows) + 1] for row in rows]
    assert report_of(read_cluster(shared_file(name)), None, None)["matrix"] == printed


@pytest.mark.parametrize(
    ("name", "under_nodes", "under_switches"),
    [
        (NDV2, [{"gpu": 4, "nic": 1}, {"gpu": 4}], []),
        (NDV4, [{"pci_switch": 1}] * 4, [{"gpu": 2, "nic": 2}] * 4),
        (NCV4, [{"gpu": 1, "nic": 1}] + [{"gpu": 1}] * 3, []),
        (P4D, [{"pci_switch": 2}] * 2, [{"gpu": 2, "nic": 1}] * 4),
        (G5, [{"pci_device": 4}, {"pci_device": 5}], []),
        (P5, [{"pci_switch": 4}] * 2, [{"pci_device": 4}] * 8),
        (OCI, [{"pci_switch": 4}] * 2, [{"pci_switch": 2}, {"gpu": 1}, {"nic": 1}] * 8),
    ],
)
def test_the_pcie_tree(name, under_nodes, under_switches):
    machine = machine_in(name)
    assert children_of_each(machine, "numa_node") == under_nodes
    assert children_of_each(machine, "pci_switch") == under_switches


@pytest.mark.parametrize(("name", "domains"), [(NDV2, "12345678"), (NDV4, "1234bcde")])
def test_gpus_without_numbers_are_in_the_order_of_their_addresses(name, domains):
    addresses = [gpu.bus_id for gpu in parts_of(machine_in(name), "gpu")]
    assert addresses == [f"000{domain}:00:00.0" for domain in domains]


@pytest.mark.parametrize(
    ("name", "kind", "gigabytes"),
    [(P4D, "gpu", 15.75), (P4D, "pci_switch", 15.75), (P5, "pci_device", 63.02), (NCV4, "gpu", 0)],
)
def test_pcie_speeds(name, kind, gigabytes):
    speeds = {round(part.bytes_per_second / 1e9, 2) for part in parts_of(machine_in(name), kind)}
    assert speeds == {gigabytes}


def test_a_nic_without_an_address():
    (nic,) = parts_of(machine_in(NCV4), "nic")
    assert (nic.name, nic.bus_id, nic.network_bytes_per_second) == ("eth0", "", 12.5e9)


def test_a_full_dump_has_nvswitches_and_two_ports_to_a_nic():
    machine = machine_in(OCI)
    assert len(parts_of(machine, "nvswitch")) == 4
    assert switch_links(machine) == [[4, 4, 5, 5]] * 8
    assert sum(link.bytes_per_second for link in machine.nvlinks) == 8 * 450e9
    nics = parts_of(machine, "nic")
    assert [nic.network_bytes_per_second for nic in nics] == [2 * 180e9 / 8] * 8
    assert [nic.name for nic in nics[:2]] == ["mlx5_0,mlx5_1", "mlx5_3,mlx5_4"]


def test_switches_that_read_5_gigatransfers_throttle_nothing():
    machine = machine_in(OCI)
    speeds = collections.Counter(
        (kinds_above(machine, switch)[0], round(switch.bytes_per_second / 1e9))
        for switch in parts_of(machine, "pci_switch")
    )
    assert speeds == {("numa_node", 0): 8, ("pci_switch", 63): 16}


@pytest.mark.parametrize(("name", "links"), [(DGX1, DGX1_LINKS), (PAIR, {(0, 1): 2})])
def test_direct_nvlinks(name, links):
    machine = machine_in(name)
    assert direct_links(machine) == links
    assert len(machine.nvlinks) == len(links)


@pytest.mark.parametrize(("name", "count"), [(A100, 12), (H200, 18)])
def test_a_matrix_that_is_all_alike_is_an_nvswitch(name, count):
    machine = machine_in(name)
    assert len(parts_of(machine, "nvswitch")) == 1
    assert switch_links(machine) == [[count]] * 8
    assert direct_links(machine) == {}


@pytest.mark.parametrize(
    ("name", "nics"),
    [
        (DGX1, [[0], [0], [1], [1], [2], [2], [3], [3]]),
        (H200, [[3], [5], [4], [0, 1, 2], [7], [9], [8], [6]]),
    ],
)
def test_the_nics_on_each_gpus_switch(name, nics):
    expected = [[f"mlx5_{nic}" for nic in beside] for beside in nics]
    assert nics_beside_each_gpu(machine_in(name)) == expected


def test_a_nic_is_on_the_node_of_its_nearest_gpu():
    machine = machine_in(PCIE)
    assert [node_of(machine, nic).number for nic in parts_of(machine, "nic")] == [0, 0, 1, 1]
