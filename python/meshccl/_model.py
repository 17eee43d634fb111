"""What the cost model predicts for a call in a running group."""

import torch
import torch.distributed as dist

from meshccl._explain import explain


def predicted_seconds(
    group: dist.ProcessGroup,
    device: torch.device,
    collective: str,
    spec: str,
    nbytes: int,
    root: int,
) -> float:
    """Leaves out torch's own time for the call."""
    plan = explain(collective, group.size(), nbytes, algorithm=spec, device=device, root=root)
    return plan.seconds
