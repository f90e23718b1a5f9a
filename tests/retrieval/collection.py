"""A made-up folder of documents, and a made-up set in BEIR's layout."""

import json
import random

WORDS = [f"w{number}" for number in range(120)]
BUILD = "build_index --load_model_path model --index_path index"
GUIDE = """---
title: w9
---
W9 w8! W7 w6!

# W1

## W2

W10 w11
w12! W13 w14!

```sh
# w15
```

## W3

> # w16

W17 w18!

W4
===

W19 w20! W21 w22!
"""


def spelled(seed, words=WORDS):
    rng = random.Random(seed)
    return " ".join(rng.choices(words, k=rng.randint(4, 7))).capitalize() + "!"


def prose(seed, paragraphs, words=WORDS):
    def paragraph(number):
        return " ".join(spelled(f"{seed} {number} {at}", words) for at in range(1 + number % 3))

    return "\n\n".join(map(paragraph, range(paragraphs)))


def prepare(space):
    for number in range(6):
        space.write(f"docs/books/{number}.txt", prose(number, 12) + "\n")
    space.write("docs/guide.md", GUIDE)
    space.write("docs/README.md", "W100 w101! W102 w103!")
    space.write("docs/logo.png", b"\x89PNG\r\n\x1a\n" + bytes(40))
    space.write("docs/noise.bin", random.Random(0).randbytes(4000))
    return space


def beir(space):
    """Each document has four words of its own, of which its query has two. The last query has none."""
    documents = [{"_id": f"d{at}", "title": "", "text": prose(at, 5, WORDS[4 * at : 4 * at + 4])} for at in range(30)]
    queries = [{"_id": f"q{at}", "text": f"w{4 * at} w{4 * at + 1}" if at < 29 else "?"} for at in range(30)]
    for name, rows in (("corpus", documents), ("queries", queries)):
        space.write(f"beir/{name}.jsonl", "".join(f"{json.dumps(row | {'metadata': {}})}\n" for row in rows))
    for split, numbers in (("train", range(20)), ("test", range(20, 30))):
        rows = "".join(f"q{at}\td{at}\t1\n" for at in numbers)
        space.write(f"beir/qrels/{split}.tsv", f"query-id\tcorpus-id\tscore\n{rows}")
    return documents, queries
