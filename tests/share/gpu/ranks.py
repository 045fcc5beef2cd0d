"""One of two NCCL ranks on one GPU, for `test_cluster.py`."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as distributed

from tests.share.gpu.programs import say


def train(rank, folder):
    """Sums over the ranks, once a line of input says so. Rank 1 is some 50 ms late each time."""
    os.environ |= {
        # NCCL refuses two ranks on a GPU unless it takes them for two hosts.
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        # A timeout ends NCCL's kernels before it ends the process.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    }
    distributed.init_process_group(
        "nccl", f"file://{folder}/store", timedelta(seconds=15), world_size=2, rank=int(rank)
    )
    part = torch.full((1024,), int(rank) + 1.0, device="cuda")
    torch.cuda._sleep(1)
    distributed.all_reduce(part * 0)
    torch.cuda.synchronize()
    sys.stdin.readline()

    sums = []
    for step in range(20):
        torch.cuda._sleep(100_000_000 * int(rank))
        sums.append(part * step)
        # In turn on PyTorch's stream for NCCL, and on the current one.
        if work := distributed.all_reduce(sums[-1], async_op=step % 2 == 0):
            work.wait()
    result = [each[0].item() for each in sums]
    distributed.destroy_process_group()
    return result


if __name__ == "__main__":
    say(globals()[sys.argv[1]](*sys.argv[2:]))
