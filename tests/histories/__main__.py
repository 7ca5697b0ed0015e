"""The long run: `./run test-crashes`."""

import argparse
import collections
import sys
import tempfile

from tests.histories.harness import Run

KILLS_PER_HISTORY = 100


def main():
    parser = argparse.ArgumentParser("./run test-crashes", description=Run.__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--durability", choices=["sync", "log"], default="sync")
    parser.add_argument("--seed", type=int, default=0, help="of the first history")
    arguments = parser.parse_args()
    totals = collections.Counter()
    for seed, done in enumerate(range(0, arguments.kills, KILLS_PER_HISTORY), arguments.seed):
        with tempfile.TemporaryDirectory() as folder:
            run = Run(folder, arguments.durability, seed)
            if violations := run.go(min(KILLS_PER_HISTORY, arguments.kills - done)):
                sys.exit(f"seed {seed} is not linearizable:\n" + "\n\n".join(violations))
        totals += run.counts
        print("linearizable:", ", ".join(f"{n:,} {what}" for what, n in totals.items()), flush=True)


if __name__ == "__main__":
    main()
