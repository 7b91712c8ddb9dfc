"""Runs many cases of the property test. From tests/: python -m properties cuda --cases 50000"""

import argparse
import multiprocessing
import os
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import host_model
from conftest import RUNTIMES, open_device

import dlops
from dlops.kernelsets import TARGETS

from . import check_seed

MOST_FAILURES = 10  # of one process; after a fault on a GPU, every later case fails too


def work(name, seeds, deadline, verbose):
    """Returns the number of cases run, the seeds that failed, and each kernel's runs."""
    if name not in ("cpu", *RUNTIMES.values()):
        host_model.install(TARGETS[name].family.vendor)
    device, done, failed, runs = open_device(name), 0, [], Counter()
    # A GPU's pool returns its memory whenever it is empty, and is slow to get it back.
    _held = dlops.empty([1], device=device.name)
    for seed in seeds:
        if time.time() > deadline or len(failed) == MOST_FAILURES:
            break
        if verbose:
            print(seed, flush=True)
        try:
            runs.update(check_seed(device, seed))
        except Exception as error:
            failed.append(seed)
            detail = error if isinstance(error, AssertionError) else traceback.format_exc()
            print(f"FAILED {seed}: {detail}\n", flush=True)
        device.forget_uploads()
        done += 1
    kernels = {k.name for k in dlops.kernels(arch=device.arch) if "reference" not in k.algorithm}
    return done, failed, {kernel: runs[kernel] for kernel in kernels}


def main():
    parser = argparse.ArgumentParser(prog="python -m properties", description=__doc__)
    parser.add_argument("device", help="cpu, cuda, rocm, or a target of the host model: gfx1201")
    parser.add_argument("--seed", type=int, default=0, help="of the first case; the next add 1")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early")
    parser.add_argument("--verbose", action="store_true", help="name each seed, to find a crash")
    args = parser.parse_args()

    start, count = time.time(), args.processes
    seeds = range(args.seed, args.seed + args.cases)
    length = -(-len(seeds) // count)
    shares = [seeds[first : first + length] for first in range(0, len(seeds), length)]
    jobs = [(args.device, share, start + args.seconds, args.verbose) for share in shares]
    if count == 1:
        outcomes = [work(*jobs[0])]
    else:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # NumPy's, which would fight for the cores
        with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
            outcomes = list(pool.map(work, *zip(*jobs, strict=True)))

    runs = Counter()
    for _, _, each in outcomes:
        runs.update(each)
    failed = [seed for _, seeds, _ in outcomes for seed in seeds]
    print(
        f"{args.device}: {sum(done for done, _, _ in outcomes)} cases "
        f"in {time.time() - start:.0f} s, of which {len(failed)} failed {failed}; "
        f"{runs.total()} runs of {len(+runs)} of the {len(runs)} kernels"
    )
    if 0 < len(never := sorted(runs.keys() - +runs)) <= 20:
        print("never run:", *never)
    return 1 if failed else 0
