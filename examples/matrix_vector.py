"""A matrix-vector product on a grid of ranks, after Mathur and Johnsson.

    python examples/matrix_vector.py [--ranks 6] [--size 1001] [--algorithm hamiltonian]
    torchrun --nproc-per-node 4 examples/matrix_vector.py

Each rank holds one tile of A, and one piece each of x and y = Ax. The ranks of a column all-gather
the part of x that their tiles need, each multiplies, and the ranks of a row reduce-scatter their
partial sums. The pieces are uneven wherever the size does not divide.
"""

import argparse
import contextlib
import math
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.multiprocessing.spawn import start_processes

import meshccl


def piece(tensor: torch.Tensor, group: dist.ProcessGroup, dim: int = 0) -> torch.Tensor:
    return tensor.tensor_split(group.size(), dim)[group.rank()]


def multiply(tile: torch.Tensor, x_piece: torch.Tensor, grid: DeviceMesh) -> torch.Tensor:
    column, row = grid.get_group("column"), grid.get_group("row")

    x_part = tile.new_empty(tile.shape[1])
    dist.all_gather(list(x_part.tensor_split(column.size())), x_piece, column)

    partial_sums = tile @ x_part
    y_piece = torch.empty_like(piece(partial_sums, row))
    dist.reduce_scatter(y_piece, list(partial_sums.tensor_split(row.size())), group=row)
    return y_piece


def run(options: argparse.Namespace) -> None:
    ranks = dist.get_world_size()
    rows = max(side for side in range(1, math.isqrt(ranks) + 1) if ranks % side == 0)
    grid = init_device_mesh("cpu", (rows, ranks // rows), mesh_dim_names=("column", "row"))
    column, row = grid.get_group("column"), grid.get_group("row")

    # Every rank makes the whole problem, only to take its share and to check the result.
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(options.size, options.size, generator=generator, dtype=torch.float64)
    x = torch.randn(options.size, generator=generator, dtype=torch.float64)
    tile = piece(piece(matrix, column, dim=0), row, dim=1)

    with meshccl.algorithm(options.algorithm) if options.algorithm else contextlib.nullcontext():
        y_piece = multiply(tile, piece(piece(x, row), column), grid)

    error = (y_piece - piece(piece(matrix @ x, column), row)).square().sum()
    dist.all_reduce(error)
    if dist.get_rank() == 0:
        print(f"{options.size} x {options.size} on a grid of {rows} x {ranks // rows} ranks")
        print(f"all-gather in columns:  {meshccl.history(column)[-1].algorithm}")
        print(f"reduce-scatter in rows: {meshccl.history(row)[-1].algorithm}")
        print(f"distance from one process's result: {error.sqrt():.1e}")
    dist.destroy_process_group()
    if not error.sqrt() < 1e-9 * options.size:
        sys.exit("the product is wrong")


def run_local_rank(rank: int, options: argparse.Namespace, store: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("meshccl", store.as_uri(), rank=rank, world_size=options.ranks)
    run(options)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Multiplies a matrix and a vector on a grid of ranks."
    )
    parser.add_argument("--ranks", type=int, default=4, help="to start, unless under torchrun")
    parser.add_argument("--size", type=int, default=1001, help="the matrix's rows and columns")
    parser.add_argument("--algorithm", metavar="SPEC", help="such as hamiltonian or gray_ring")
    options = parser.parse_args()
    if min(options.ranks, options.size) < 1:
        parser.error("--ranks and --size are 1 or more")
    if "RANK" in os.environ:
        dist.init_process_group("meshccl")
        run(options)
        return
    with tempfile.TemporaryDirectory() as folder:
        arguments = (options, Path(folder) / "store")
        start_processes(run_local_rank, arguments, options.ranks, start_method="fork")


if __name__ == "__main__":
    main()
