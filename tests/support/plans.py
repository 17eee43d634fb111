"""Ways to look at `meshccl.explain`'s plans, and files to give it."""

import json
from collections import Counter

# The all-to-alls that forward nothing.
SERVING_SPLITS = ("direct", "shift", "pairwise", "switched", "balanced")


def messages_of(plan):
    return [message for messages in plan.rounds for message in messages]


def pairs_of(messages):
    return [(message.src, message.dst) for message in messages]


def sent_by_rank(plan):
    sent = Counter()
    for message in messages_of(plan):
        sent[message.src] += message.nbytes
    return sent


def crossing(messages, side_of):
    return [message for message in messages if side_of(message.src) != side_of(message.dst)]


def cluster_file(folder, **fields):
    path = folder / "cluster.json"
    path.write_text(json.dumps({"version": 1, **fields}))
    return path
