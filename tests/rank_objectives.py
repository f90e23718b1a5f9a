"""Objectives for tests of several ranks: a contrastive one, and one in which many rows have no label."""

from tencentpretrain.data.example import Answers, Example, Text
from tencentpretrain.objectives import CorpusLoader, Objective, PretrainTrainer, mlm, prefixlm


class PairLoader(CorpusLoader):
    def from_items(self, items, rng):
        return Example({"src_0": Text(items[0]), "src_1": Text(items[1])}, {"clr": Answers.of_sequence(0)})


class PairTrainer(PretrainTrainer):
    targets = ("clr",)
    needs_dual = True


class LeaderOnlyLoader(mlm.MlmDataLoader):
    def dealt_batches(self, deal, seed):
        draws = [draw for batch in deal for draw in batch]
        self.unlabelled = {draw.example for draw in draws[4:]}  # Rank 1's half of a batch of 8.
        return super().dealt_batches(deal, seed)

    def example(self, index, rng):
        example = super().example(index, rng)
        if index in getattr(self, "unlabelled", ()):
            return Example(example.streams, {"mlm": Answers.from_position(0, [])})
        return example


OBJECTIVES = {
    "pairs": Objective(prefixlm.PrefixlmDataset, PairLoader, PairTrainer),
    "leader_only": Objective(mlm.MlmDataset, LeaderOnlyLoader, mlm.MlmTrainer),
}
