"""Indexing and search with all-MiniLM-L6-v2. Linux only.

`indexing`: our whole `build_index` on --chapters of the novels, beside sentence-transformers' `encode` on its passages.
`phrases`: hybrid search in that index for 100 phrases of 6 to 12 words from anywhere in those chapters.
`size`: all the novels in about 10,000 and 100,000 short passages, by a model without layers to speak of, but with
MiniLM's width: the heap while indexing, and the time of a hybrid query besides encoding.
`quality`: nDCG@10 on whole documents of SciFact and Cranfield, before and after `adapt_retriever --budget`.
"""

import contextlib
import gzip
import io
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from common import DATA, ENGLISH, ROOT, Row, command, new_parser, report, run, watch

sys.path.insert(0, str(ROOT))
os.environ.setdefault("TQDM_DISABLE", "1")

import tencentpretrain
from tencentpretrain import cli
from tencentpretrain.checkpoint import save_checkpoint
from tencentpretrain.config import TokenizerConfig, groups, read_model_config
from tencentpretrain.config.retrieval import LookupConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.tally import Tally
from tencentpretrain.model_builder import build_model
from tencentpretrain.retrieval.index import Index
from tencentpretrain.retrieval.searcher import Searcher
from tencentpretrain.retrieval.towers import QUERY
from tencentpretrain.runtime.hardware import Hardware, default_device
from tencentpretrain.tokenizers import load_tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def chapters() -> list[dict[str, str]]:
    lines = (
        line for path in sorted(DATA.glob("prose/train-*")) for line in gzip.decompress(path.read_bytes()).splitlines()
    )
    return [{"id": str(number), "text": json.loads(line)["text"]} for number, line in enumerate(lines)]


def phrases(documents: list[dict[str, str]]) -> Iterator[tuple[dict[str, str], int, int]]:
    rng = random.Random(0)
    for document in rng.choices(documents, [len(one["text"]) for one in documents], k=100):
        words, count = list(re.finditer(r"\S+", document["text"])), rng.randint(6, 12)
        first = rng.randrange(len(words) - count)
        yield document, words[first].start(), words[first + count - 1].end()


def find_phrases(path: Path, documents: list[dict[str, str]]) -> Row:
    asked = list(phrases(documents))
    found = tencentpretrain.load_index(path).search(
        [one["text"][start:end] for one, start, end in asked], mode="hybrid"
    )
    right = [(*own, hits[0]) for own, hits in zip(asked, found, strict=True) if hits[0]["id"] == own[0]["id"]]
    assert all(one["text"][hit["start"] : hit["end"]] == hit["text"] for one, _, _, hit in right)
    at_place = sum(hit["start"] < end and start < hit["end"] for _, start, end, hit in right)
    return {"chapters": len(documents), "right_chapter": len(right), "right_place": at_place}


def indexing(folder: Path, documents: list[dict[str, str]], precision: str) -> Iterator[Row]:
    from sentence_transformers import SentenceTransformer

    flags = {"load_model_path": f"hf:{MODEL}", "index_path": folder / "index", "overwrite": True, "log_level": "ERROR"}
    tencentpretrain.build_index(corpus_path=[{"text": "Imports are done now."}], **flags)
    started = time.perf_counter()
    tencentpretrain.build_index(corpus_path=documents, precision=precision, **flags)
    ours, index = time.perf_counter() - started, Index(str(folder / "index"))
    texts = [index.passage(row).text for row in range(len(index))]
    dtype = Hardware(default_device(), precision).dtype(training=False)
    peer = SentenceTransformer(MODEL, model_kwargs={"dtype": dtype})
    yield {"side": "ours", "passages": len(texts), "seconds": ours, "our_ratio": 1.0}
    for batch_size in (8, 32):
        peer.encode(texts[:batch_size])
        started = time.perf_counter()
        peer.encode(texts, batch_size=batch_size)
        seconds = time.perf_counter() - started
        yield {
            "side": f"encode, batch {batch_size}",
            "passages": len(texts),
            "seconds": seconds,
            "our_ratio": seconds / ours,
        }


def size(folder: Path) -> Iterator[Row]:
    tokenizer = load_tokenizer(TokenizerConfig(vocab_path=str(ENGLISH[1])))
    sizes = {"emb_size": 384, "hidden_size": 384, "heads_num": 1, "attention_head_size": 8, "feedforward_size": 8}
    config = read_model_config("bert/tiny", **sizes, layers_num=1, target=(), vocab_size=len(tokenizer), pooling="mean")
    save_checkpoint(folder / "model", build_model(config), {"tokenizer": tokenizer.to_dict()})
    for documents in (chapters()[::10], chapters()):
        (folder / "corpus.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in documents))
        flags = {
            "corpus_path": folder / "corpus.jsonl",
            "index_path": folder / "large",
            "seq_length": 72,
            "overwrite": True,
        }
        built = watch(command("scripts/build_index.py", load_model_path=folder / "model", **flags))
        settings = Settings((LookupConfig, *groups.RETRIEVER), {"index_path": folder / "large", "mode": "hybrid"})
        searcher, seconds = Searcher(settings), []
        for document, start, end in phrases(documents):
            query = document["text"][start:end]
            vectors, started = searcher.towers.vectors([("", query)], QUERY, Tally()), time.perf_counter()
            searcher.hits(searcher.rank([query], vectors, settings.build(LookupConfig), 10)[0])
            seconds.append(time.perf_counter() - started)
        times = {"median_ms": 1000 * statistics.median(seconds), "p95_ms": 1000 * sorted(seconds)[94]}
        yield {
            "passages": len(searcher.index),
            "heap_mib": max(built["heaps"]),
            **times,
            **find_phrases(folder / "large", documents),
        }


def scores(folder: Path, model: object, name: str) -> Row:
    tencentpretrain.build_index(
        load_model_path=model, corpus_path=DATA / name, index_path=folder / "set", cut_documents=False, overwrite=True
    )
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.run(["evaluate_retriever", "--index_path", str(folder / "set"), "--questions_path", str(DATA / name)])
    last = json.loads(printed.getvalue().splitlines()[-1])
    rows = {"dense": last, "bm25": last["bm25"], "hybrid": last["hybrid"]}
    return {mode: f"{own['ndcg@10']:.4f}" for mode, own in rows.items()}


def quality(folder: Path, names: list[str], budget: str) -> Iterator[Row]:
    for name in names:
        yield {"set": name, "model": "start", "seconds": None, **scores(folder, f"hf:{MODEL}", name)}
        flags = {"corpus_path": DATA / name, "budget": budget, "output_model_path": folder / name}
        started = time.perf_counter()
        print(run(command("scripts/adapt_retriever.py", pretrained_model_path=f"hf:{MODEL}", **flags)), file=sys.stderr)
        yield {
            "set": name,
            "model": "adapted",
            "seconds": time.perf_counter() - started,
            **scores(folder, folder / name, name),
        }


def main() -> None:
    parser = new_parser(__doc__, text=None)
    parts = ["indexing", "size", "quality"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--chapters", type=int, default=40)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of both sides in `indexing`")
    parser.add_argument("--sets", nargs="+", default=["cranfield", "scifact"])
    parser.add_argument("--budget", default="15m")
    arguments, tables = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name:
        folder, documents = Path(name), chapters()[: arguments.chapters]
        if "indexing" in arguments.parts:
            tables["indexing"] = list(indexing(folder, documents, arguments.precision))
            tables["phrases"] = [find_phrases(folder / "index", documents)]
        if "size" in arguments.parts:
            tables["size"] = list(size(folder))
        if "quality" in arguments.parts:
            tables["quality"] = list(quality(folder, arguments.sets, arguments.budget))
    report(tables, {}, arguments.json)


if __name__ == "__main__":
    main()
