"""Machines and clusters as files describe them, and `meshccl topo`."""

from meshccl._topology.command import add_command
from meshccl._topology.reading import read_cluster

__all__ = ["add_command", "read_cluster"]
