"""The inverse cloze task (Lee et al. 2019): find the block of sentences that a sentence was taken from.

Blocks are cut as Megatron cuts them. An example is stored as its document's title, then its sentences.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tencentpretrain.batch import Ints, Metrics, Terms
from tencentpretrain.config import DataConfig, ModelConfig
from tencentpretrain.data.corpus import CorpusFormat
from tencentpretrain.data.example import Example
from tencentpretrain.data.matches import ids_key, wanted_keys
from tencentpretrain.data.megatron import Arrangement, MegatronFiles, arrange_examples
from tencentpretrain.data.passages import passage_text, retrieval_example, title_length
from tencentpretrain.data.prose import split_sentences
from tencentpretrain.data.store import Dataset
from tencentpretrain.objectives.base import CorpusLoader, DatasetBuilder, Items, Line, PretrainTrainer, Recipe

_LONGEST_SENTENCE = 512
_GROUPS_PER_DATASET = 1 << 36  # Keeps the blocks of a mixture's datasets apart.


def cut_blocks(lengths: Sequence[int], title: int, config: DataConfig) -> Iterator[slice]:
    """Cut a document, given the lengths of its sentences and title. Blocks overshoot; a short tail joins the last."""
    least = 1 if config.use_one_sent_docs else 2
    if len(lengths) < least or max(lengths) > _LONGEST_SENTENCE:
        return
    budget = config.seq_length - 3 - title_length(title, config.seq_length)
    start = tokens = 0
    for stop, length in enumerate(lengths, 1):
        tokens += length
        if stop == len(lengths) or (tokens >= budget and min(stop - start, len(lengths) - stop) >= least):
            yield slice(start, stop)
            start, tokens = stop, 0


class IctDataset(DatasetBuilder):
    """Splits documents into sentences, and stores them in blocks."""

    format = CorpusFormat(
        "documents of two sentences or more: blank-line separated, JSON Lines with text and title, or a table of those",
        ("text", "title"),
        ("title",),
        has_documents=True,
        has_titles=True,
    )
    settings = ("query_in_block_prob", "use_one_sent_docs", "mask_same_document")
    least_seq_length = 5
    least_documents = 2

    def encode(self, texts: dict[str, str]) -> dict[str, list[int]]:
        if "text" in texts:
            texts = {str(number): sentence for number, sentence in enumerate(split_sentences(texts["text"]))}
        return {name: self.recipe.tokenizer.encode(text) for name, text in texts.items()}

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        rows = [line.ids for line in lines]
        title = rows[0].get("title", [])
        sentences = [ids for row in rows if "title" not in row for ids in row.values() if ids]
        blocks = list(cut_blocks(list(map(len, sentences)), len(title), self.config))
        if not blocks:
            self.tally.dropped += sum("title" not in row for row in rows)
        return ([title, *sentences[block]] for block in blocks)

    @classmethod
    def arrange(cls, files: MegatronFiles, recipe: Recipe) -> Arrangement:
        def blocks(document: int, title: int) -> Iterator[list[int]]:
            items = files.sentences(document)
            for block in cut_blocks(files.text.sizes[items].tolist(), title, recipe.config):
                yield [~document, *items[block].tolist()]

        files.open_titles()
        return arrange_examples(map(blocks, files.documents.tolist(), files.lengths(~files.documents).tolist()))


class IctDataLoader(CorpusLoader):
    """Draws a sentence as the query, and serves the rest of its block, or sometimes all, as the passage."""

    compares_examples = True

    def from_store(self, dataset: Dataset, index: int, rng: np.random.Generator) -> Example:
        block, tokenizer = self.indices[index], self.recipe.tokenizer
        title, *sentences = dataset.example(block)
        chosen = int(rng.integers(len(sentences)))
        query: Ints = sentences[chosen]
        sentence_keys = list(map(ids_key, sentences))  # Any block that has the query's sentence is right for it.
        if rng.random() >= self.config.query_in_block_prob and len(sentences) > 1:
            del sentences[chosen]
        # A batch that spans two epochs may hold a block twice, and that is never its own negative.
        group = dataset.document_of(block) if self.config.mask_same_document else block
        group += self.recipe.dataset_number * _GROUPS_PER_DATASET
        context = passage_text(tokenizer, title, np.concatenate(sentences), self.seq_length)
        wanted, offered = wanted_keys([group, sentence_keys[chosen]]), [group, *sentence_keys]
        return retrieval_example(passage_text(tokenizer, [], query, self.seq_length), [context], wanted, [offered])


class IctTrainer(PretrainTrainer):
    """Trains both towers, and reports how often the right block is among the k best."""

    targets = ("ict",)
    needs_dual = True
    log_fields = (("acc", "acc:"),)

    @classmethod
    def metrics(cls, terms: Terms, model: ModelConfig) -> Metrics:
        hits, count = terms["ict"].correct.flatten().tolist()[1:], max(1, terms["ict"].count)
        ranked = zip(model.retriever_report_topk_accuracies, hits, strict=True)
        return super().metrics(terms, model) | {f"top{k}_acc": 100 * found / count for k, found in ranked}
