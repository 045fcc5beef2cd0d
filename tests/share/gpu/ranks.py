"""One of two NCCL ranks on one GPU, for `test_cluster.py`."""

import os
import sys
import time

import torch
import torch.distributed as distributed

from tests.share.gpu.programs import say


def train(rank, folder):
    """Sums over the ranks, and gives the results and how long they took."""
    # NCCL refuses two ranks on a GPU unless it takes them for two hosts.
    os.environ |= {
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    distributed.init_process_group("nccl", f"file://{folder}/store", world_size=2, rank=int(rank))
    part = torch.full((1024,), int(rank) + 1.0, device="cuda")
    distributed.all_reduce(part.clone())
    torch.cuda.synchronize()

    start, sums = time.monotonic(), []
    for step in range(100):
        torch.cuda._sleep(200_000 * (1 + int(rank)))
        sums.append(part * step)
        distributed.all_reduce(sums[-1])
    result = {"sums": [each[0].item() for each in sums], "seconds": time.monotonic() - start}
    distributed.destroy_process_group()
    return result


if __name__ == "__main__":
    say(globals()[sys.argv[1]](*sys.argv[2:]))
