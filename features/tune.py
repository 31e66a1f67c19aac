"""Search for the LETTER_CLASSES and BUCKETS of generate.py that let the least text through the kernel's filter.

python features/tune.py TRACES.jsonl[.gz]...
"""

import gzip
import json
import math
import random
import re
import sys
from functools import reduce
from operator import and_, or_
from string import ascii_lowercase

from generate import ANY, KEYWORDS, WINDOW, window

SAMPLE_CHARS = 200_000
STEPS = 120_000


def sample(paths: list[str], rng: random.Random) -> str:
    prompts: set[str] = set()
    for path in paths:
        with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as lines:
            prompts.update(json.loads(line)["prompt"][:1000] for line in lines)
    shuffled = rng.sample(sorted(prompts), len(prompts))
    return re.sub("[^A-Za-z]", " ", " ".join(shuffled)[:SAMPLE_CHARS]).lower()


def main(paths: list[str]) -> None:
    rng = random.Random(0)
    text = sample(paths, rng)
    # Sets of text positions, as the bits of an int.
    where = {char: int("".join("01"[c == char] for c in reversed(text)), 2) for char in ANY}
    shifted = [{char: bits >> place for char, bits in where.items()} for place in range(WINDOW)]
    windows = [window(keyword) for keyword in KEYWORDS]
    classes = {" ": 0} | {char: 1 + i % 15 for i, char in enumerate(ascii_lowercase)}
    buckets = dict(enumerate(rng.choices(range(8), k=len(KEYWORDS))))

    def let_through(bucket: int) -> int:
        places = []
        for place in range(WINDOW):
            seen = {classes[char] for k, b in buckets.items() if b == bucket for char in windows[k][place]}
            if len(seen) < len(set(classes.values())):
                places.append(reduce(or_, (bits for c, bits in shifted[place].items() if classes[c] in seen), 0))
        return reduce(and_, places, (1 << len(text)) - 1)

    passed = [let_through(bucket) for bucket in range(8)]
    cost = reduce(or_, passed).bit_count()
    for step in range(STEPS):
        if rng.random() < 0.05:
            table, key, value, changed = classes, rng.choice(ascii_lowercase), rng.randrange(1, 16), range(8)
        else:
            table, key, value = buckets, rng.randrange(len(KEYWORDS)), rng.randrange(8)
            changed = (buckets[key], value)
        before, table[key] = table[key], value
        trial = [let_through(b) if b in changed else passed[b] for b in range(8)]
        trial_cost = reduce(or_, trial).bit_count()
        temperature = 0.03 * 0.02 ** (step / STEPS)
        if len(set(classes.values())) == 16 and math.log(trial_cost / cost) <= temperature * rng.expovariate(1):
            passed, cost = trial, trial_cost
        else:
            table[key] = before

    groups = sorted("".join(c for c in ascii_lowercase if classes[c] == number) for number in range(1, 16))
    print(f"# {1024 * cost / len(text):.1f} candidates in 1,024 characters")
    print(f'LETTER_CLASSES = "{" ".join(groups)}"\nBUCKETS = "{"".join(map(str, buckets.values()))}"')


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
