"""A job that is saved as it runs, and resumed on other ranks, matches one that never stopped."""

import torch.distributed as dist

import meshccl
from support.ranks import run_ranks
from support.training import (
    STEPS,
    assert_same_weights,
    make_model,
    make_optimizer,
    shard,
    train,
    trained_alone,
)

BATCHES = range(6)  # of each step, which two ranks and three can share
BEFORE, AFTER = range(2), range(2, STEPS)


def state_of(model, optimizer):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def save_while_training(me, folder):
    from torch.distributed import checkpoint

    model = shard(make_model(seed=0), me.device, (me.size,))
    optimizer, batches = make_optimizer(model), BATCHES[me.rank :: me.size]
    own_group = dist.new_group()  # a thread makes the checkpoint's calls, in between ours
    train(model, batches, optimizer=optimizer, steps=BEFORE)
    saving = checkpoint.async_save(
        state_of(model, optimizer), checkpoint_id=folder, process_group=own_group
    )
    train(model, batches, optimizer=optimizer, steps=AFTER)
    saving.result()
    assert {"gather", "scatter"} <= {call.collective for call in meshccl.history(own_group)}
    assert_same_weights(model, trained_alone(len(BATCHES)))


def resume(me, folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import set_state_dict

    model = shard(make_model(seed=1), me.device, (me.size,))
    optimizer = make_optimizer(model)
    state = state_of(model, optimizer)
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(model, BATCHES[me.rank :: me.size], optimizer=optimizer, steps=AFTER)
    assert_same_weights(model, trained_alone(len(BATCHES)))


def test_async_save_and_resuming_on_fewer_ranks(cpu_route, tmp_path):
    run_ranks(save_while_training, 3, tmp_path, route=cpu_route)
    run_ranks(resume, 2, tmp_path, route=cpu_route)
