"""The upgrade gate's rates of false alarms and of misses, on gaps from `tim probe --save`.

Each trial takes two sets of sequences from the file that share none, and multiplies the gaps of the second.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from tabulate import tabulate

from tim_plugin.data.baseline import read_baseline
from tim_plugin.doctor.regression import Verdict, compare_gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="saved with at least twice --sequences")
    parser.add_argument("--sequences", type=int, default=64)
    parser.add_argument("--trials", type=int, default=200)
    args = parser.parse_args()
    pool = [np.array(row) for row in read_baseline(args.file).gaps]
    generator = np.random.default_rng(0)
    rows = []
    for factor in (1, 1.25, 1.5, 2):
        verdicts: Counter[Verdict] = Counter()
        for _ in range(args.trials):
            old, new = generator.choice(len(pool), (2, args.sequences), replace=False)
            baseline = [pool[index].tolist() for index in old]
            verdicts[compare_gaps(baseline, [(factor * pool[index]).tolist() for index in new]).verdict] += 1
        rows.append([factor, *(verdicts[verdict] for verdict in Verdict)])
    print(tabulate(rows, ["gaps multiplied by", *(verdict.value for verdict in Verdict)]))


if __name__ == "__main__":
    main()
