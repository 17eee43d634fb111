from collections.abc import Callable
from datetime import timedelta

from torch._C import _distributed_c10d as c10d

class Options(c10d.Backend.Options):
    def __init__(self, is_high_priority: bool, max_blocks: int) -> None: ...
    @property
    def is_high_priority_stream(self) -> bool: ...
    @property
    def max_sms(self) -> int | None: ...

class Backend(c10d.Backend):
    def __init__(
        self,
        store: c10d.Store,
        rank: int,
        ranks: int,
        timeout: timedelta,
        options: Options,
        description: Cluster | None,
    ) -> None: ...
    def history(self) -> list[tuple[str, int, str]]: ...
    def cuda_path(self) -> str | None: ...

class Planner:
    def __init__(
        self,
        collective: str,
        ranks: int,
        root: int,
        nbytes: int,
        on_gpu: bool,
        cluster: Cluster | None,
    ) -> None: ...
    def choose(self) -> str: ...
    def spell(self, spec: str) -> str: ...
    def candidates(self) -> list[str]: ...
    def seconds(self, spec: str) -> float: ...
    def least_seconds(self) -> float: ...
    def messages(self, spec: str) -> list[list[tuple[int, int, int]]]: ...
    def count_messages(self, spec: str) -> int: ...
    def hosts(self) -> list[list[int]]: ...

def close_all_groups() -> None: ...
def algorithms(collective: str, ranks: int, on_gpu: bool) -> list[str]: ...
def check_algorithm(spec: str) -> None: ...
def force(spec: str | None) -> str | None: ...
def set_kernel_finder(finder: Callable[[int, int], str | None]) -> None: ...
def substitute_library(name: str, path: str) -> None: ...
def use_emulated_gpu() -> None: ...

class PartKind:
    host: PartKind
    socket: PartKind
    numa_node: PartKind
    cache: PartKind
    host_bridge: PartKind
    pci_switch: PartKind
    gpu: PartKind
    nic: PartKind
    pci_device: PartKind
    nvswitch: PartKind
    name: str
    value: int

# Reading a field that is a list makes a copy of the list.
class Part:
    kind: PartKind
    parent: int
    number: int
    name: str
    bus_id: str
    cpus: list[int]
    bytes_per_second: float
    network_bytes_per_second: float
    def __init__(
        self,
        kind: PartKind,
        parent: int = -1,
        number: int = -1,
        name: str = "",
        bus_id: str = "",
        cpus: list[int] = ...,
        bytes_per_second: float = 0,
        network_bytes_per_second: float = 0,
    ) -> None: ...

class NvLink:
    gpu: int
    peer: int
    count: int
    bytes_per_second: float
    def __init__(self, gpu: int, peer: int, count: int, bytes_per_second: float, /) -> None: ...

class Machine:
    parts: list[Part]
    nvlinks: list[NvLink]
    def __init__(self, parts: list[Part] = ..., nvlinks: list[NvLink] = ..., /) -> None: ...

class Network:
    parent_of_switch: list[int]
    switch_of_host: list[int]
    mesh_sides: list[int]
    link_bytes_per_second: float
    trunk_bytes_per_second: float
    hop_seconds: float

class Cluster:
    machine: Machine
    hosts: int
    ranks_per_host: int
    host_names: list[str]
    network: Network
    def __init__(self, machine: Machine, /) -> None: ...

class Cores:
    allowed: list[int]
    quota: float

def detect_cpus(root: str = "/") -> Machine: ...
def detect_machine(root: str = "/") -> Machine: ...
def usable_cores(root: str = "/") -> Cores: ...
def normal_bus_id(text: str) -> str: ...
def pcie_bytes_per_second(gigatransfers: float, lanes: int) -> float: ...
def nvlink_bytes_per_second(sm: int) -> float: ...
def forget_nominal_speeds(machine: Machine) -> None: ...
