"""Writes the parts of sys/ and proc/ that describe a machine, as Linux lays them out."""

import os

GPU, INFINIBAND, ETHERNET, BRIDGE = "0x030200", "0x020700", "0x020000", "0x060400"


class Tree:
    def __init__(self, root):
        self.root = root

    def write(self, folder, files):
        for name, text in files.items():
            file = self.root / folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n")

    def link(self, name, target):
        link = self.root / name
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(os.path.relpath(self.root / target, link.parent))

    def cpus(self, cores, *, sockets, nodes, caches):
        """Counts are for the whole machine. Core c has the CPUs c and c + cores."""

        def sharing(core, groups):
            size = cores // groups
            first = core // size * size
            return f"{first}-{first + size - 1},{cores + first}-{cores + first + size - 1}"

        self.write("sys/devices/system/cpu", {"online": f"0-{2 * cores - 1}"})
        for cpu in range(2 * cores):
            core = cpu % cores
            files = {
                "topology/physical_package_id": core * sockets // cores,
                "topology/core_siblings_list": sharing(core, sockets),
                "cache/index0/level": 1,
                "cache/index0/shared_cpu_list": f"{core},{core + cores}",
                "cache/index3/level": 3,
                "cache/index3/shared_cpu_list": sharing(core, caches),
            }
            self.write(f"sys/devices/system/cpu/cpu{cpu}", files)
        for node in range(nodes):
            cpus = sharing(node * cores // nodes, nodes)
            self.write(f"sys/devices/system/node/node{node}", {"cpulist": cpus})

    def pci(
        self, above, address, pci_class=BRIDGE, *, node=-1, speed=8.0, lanes=16, vendor="0x10de"
    ):
        """Returns the function's folder."""
        folder = f"{above}/{address}"
        files = {"class": pci_class, "vendor": vendor, "numa_node": node, "max_link_width": lanes}
        files |= {"max_link_speed": f"{speed} GT/s PCIe", "current_link_speed": "2.5 GT/s PCIe"}
        self.write(folder, files)
        self.link(f"sys/bus/pci/devices/{address}", folder)
        return folder

    def interface(self, device, name, megabits, state="up", port=0):
        self.write(
            f"{device}/net/{name}", {"speed": megabits, "operstate": state, "dev_port": port}
        )
        self.link(f"{device}/net/{name}/device", device)
        self.link(f"sys/class/net/{name}", f"{device}/net/{name}")

    def rdma(self, device, name, gigabits, state="4: ACTIVE", port=1):
        folder = f"{device}/infiniband/{name}"
        self.write(f"{folder}/ports/{port}", {"rate": f"{gigabits} Gb/sec (4X)", "state": state})
        self.link(f"{folder}/device", device)
        self.link(f"sys/class/infiniband/{name}", folder)


def dgx1(tree):
    """Two Xeons of 20 cores, each with two switches that have two GPUs and a NIC.

    GPU i is on bus i, as the emulated ones are.
    """
    tree.cpus(40, sockets=2, nodes=2, caches=2)
    for switch in range(4):
        node = switch // 2
        root_bus = f"0000:{0x70 + 0x10 * node:02x}"
        root_port = tree.pci(f"sys/devices/pci{root_bus}", f"{root_bus}:0{switch}.0", node=node)
        upstream = tree.pci(root_port, f"0000:1{switch}:00.0", node=node)
        ports = [tree.pci(upstream, f"0000:2{switch}:0{port}.0", node=node) for port in range(3)]
        for place in range(2):
            tree.pci(ports[place], f"0000:0{2 * switch + place}:00.0", GPU, node=node)
        nic = tree.pci(ports[2], f"0000:3{switch}:00.0", INFINIBAND, node=node, vendor="0x15b3")
        tree.rdma(nic, f"mlx5_{switch}", 100)
        tree.interface(nic, f"ib{switch}", 100_000)
    tree.pci("sys/devices/pci0000:70", "0000:70:1c.0", "0x030000", vendor="0x1a03")  # the console
    tree.write("sys/devices/virtual/net/lo", {"operstate": "unknown"})
    tree.link("sys/class/net/lo", "sys/devices/virtual/net/lo")
