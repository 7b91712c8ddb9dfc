"""GroupNorm of a frame whose rows lie on several ranks. Only the statistics travel.

torchrun --standalone --nproc-per-node 2 examples/frame_across_ranks.py
"""

import torch
import torch.distributed as dist

import dlops

GROUPS = 8


def normalise_strip(strip):
    """This rank's rows of `group_norm(frame)`. The ranks' strips may differ in height."""
    ranks = dist.get_world_size()
    heights = [None] * ranks
    dist.all_gather_object(heights, strip.shape[2])
    own = dlops.group_norm_stats(strip, GROUPS)
    parts = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(parts, own)
    stats = dlops.merge_stats(parts, heights)
    return dlops.group_norm(strip, GROUPS, stats=stats, activation="silu")


def main():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every rank makes the whole frame, but only to check the result
    frame = torch.randn(1, 32, 45, 64) + torch.linspace(0, 5, 45)[:, None]
    result = normalise_strip(frame.tensor_split(ranks, dim=2)[rank])
    whole = dlops.group_norm(frame, GROUPS, activation="silu")
    torch.testing.assert_close(result, whole.tensor_split(ranks, dim=2)[rank])
    print(f"rank {rank}: its {result.shape[2]} rows equal those of the whole frame")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
