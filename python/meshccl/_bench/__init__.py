"""`meshccl bench`: times a collective with nccl-tests' flags and columns, and checks it."""

from meshccl._bench.command import add_command

__all__ = ["add_command"]
