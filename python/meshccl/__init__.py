"""Fast collectives for torch.distributed. Importing meshccl registers the "meshccl" backend."""

from meshccl._backend import register as _register
from meshccl._calls import Call, algorithm, history
from meshccl._explain import Message, Plan, algorithms, explain
from meshccl._options import Options
from meshccl._tuning.session import tune

__all__ = [
    "Call",
    "Message",
    "Options",
    "Plan",
    "algorithm",
    "algorithms",
    "explain",
    "history",
    "tune",
]

_register()
