"""Made-up traffic whose answer lengths follow known rules."""

import json
import random

THINGS = [
    f"{a}{b}{c}" for a in ("ba", "ko", "mi", "su", "te", "zo") for b in ("ran", "lip", "dov", "nek") for c in "aiou"
]
# Nothing in the 19 features, the word families or the prompt's length tells these apart.
ASKS = {"zib": 50, "zob": 400, "zub": 1500}


def traffic(count, seed=0, asks=ASKS, shares=None, noise=0.25, **fields):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        (ask,) = rng.choices(list(asks), shares)
        prompt = f"{ask} {' '.join(rng.sample(THINGS, rng.randint(3, 8)))}"
        rows.append({"prompt": prompt, "output_tokens": round(asks[ask] * rng.lognormvariate(0, noise)), **fields})
    return rows


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def mean_expected(model, rows, **options):
    return sum(model.predict(row["prompt"], **options).expected_tokens for row in rows) / len(rows)
