"""Put one job through many faults in random order, with nobody stepping in: python -m tests.cluster.campaign"""

import argparse
import itertools
import random
import signal
import statistics
import sys
import time
from collections import defaultdict

from tests.cluster import slurm, store
from tests.cluster.faults import FAULTS, Training


def main():
    names = {fault.__name__: fault for fault in FAULTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calm", type=float, default=2, metavar="SECONDS", help="the longest wait before a fault")
    parser.add_argument("--only", nargs="+", choices=names, default=list(names))
    options = parser.parse_args()
    if obstacle := slurm.obstacle() or store.obstacle():
        sys.exit(f"No cluster: {obstacle}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    draw, costs = random.Random(options.seed), defaultdict(list)
    kinds = itertools.cycle(draw.sample(options.only, len(options.only)))
    order = draw.sample(list(itertools.islice(kinds, options.faults)), options.faults)
    with slurm.Cluster() as cluster:
        training = Training(cluster, draw)
        for number, name in enumerate(order, 1):
            time.sleep(draw.uniform(0, options.calm))
            began, trained = time.monotonic(), training.seconds_trained()
            training.suffer(names[name])
            taken = time.monotonic() - began
            costs[name].append(taken - (training.seconds_trained() - trained))
            print(f"{number:3} {name:30} {taken:3.0f} s, {costs[name][-1]:3.0f} s of them not training", flush=True)
        seconds = training.finish()
        steps, trained = training.assert_same_as_unbroken(), training.seconds_trained()
    for name, lost in sorted(costs.items()):
        print(f"{name:30} {len(lost):2} times, each costing {statistics.mean(lost):3.0f} s")
    print(f"After {len(order)} faults and {steps} steps, the weights, the optimizer and the history are bit for bit")
    print(f"those of an unbroken run. Of {seconds:.0f} s, {trained:.0f} s went to training: {trained / seconds:.0%}.")


if __name__ == "__main__":
    main()
