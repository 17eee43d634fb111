"""Machines and clusters as files describe them, and `meshccl topo`."""

from meshccl._topology.reading import read_cluster

__all__ = ["read_cluster"]
