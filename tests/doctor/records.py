"""Made-up captures, for tests of what is done with the numbers rather than of where they came from."""

import json

import numpy as np


def noisy(rows=8, tokens=24, noise=0.02, seed=0, ragged=False, **facts):
    rng, records = np.random.default_rng(seed), []
    for _ in range(rows):
        length = int(rng.integers(2, tokens)) if ragged else tokens
        rollout = -rng.exponential(1.5, length).astype(np.float32) - np.float32(0.01)
        trainer = np.minimum(rollout + rng.normal(0, noise, length), 0).astype(np.float32)
        records.append(
            {
                "format": 1,
                "token_ids": rng.integers(2, 190, 3 + length).tolist(),
                "mask": [0] * 3 + [1] * length,
                "rollout_log_probs": [None] * 3 + rollout.tolist(),
                "trainer_log_probs": [None] * 3 + trainer.tolist(),
                "advantage": float(rng.choice([-1, 0.5])),
                **facts,
            }
        )
    return records


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def save(path, records):
    path.write_text(lines(records))
    return path


def causes(result):
    return [finding["cause"] for finding in result["findings"]]
