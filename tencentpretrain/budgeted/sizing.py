"""Apply the rule to this machine, this corpus and what the user has fixed."""

import dataclasses
import math
from dataclasses import dataclass

from tencentpretrain.budgeted import rule
from tencentpretrain.budgeted.devices import Devices
from tencentpretrain.budgeted.request import Request
from tencentpretrain.budgeted.start import Start
from tencentpretrain.budgeted.steps import Flags
from tencentpretrain.budgeted.timing import guess_tokens_per_second
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.config.settings import read_model_config

_TRAINING_SHARE = 0.85  # Of the time that is left when the size is chosen.
_TIMED_ACTIVATIONS = 2**17  # Tokens times width. On a CPU, more would only take longer to time.


@dataclass(frozen=True)
class Sizing:
    """Gives the sizes of the model, the vocabulary, the rows and the batches."""

    request: Request
    start: Start
    devices: Devices

    def choose(self) -> tuple[rule.Size, float]:
        """Return the size, and about how many tokens the budget buys at it."""
        tokens = self.request.budget.tokens
        if fixed := self._fixed_size():
            return fixed, tokens or self._affordable_tokens(fixed)
        if tokens:
            return self._allowed(rule.size_for_tokens(tokens)), tokens
        # A larger model uses the machine better, so each guess is timed in turn, until one comes back.
        size, timed = self._allowed(rule.Size(2)), dict[rule.Size, float]()
        while size not in timed:
            timed[size] = self._affordable_tokens(size)
            size = self._allowed(rule.size_for_work(timed[size] * size.weights))
        return size, timed[size]

    def vocabulary(self, size: rule.Size) -> int:
        """Return the number of tokens."""
        return self.start.vocab_size or size.vocabulary(self.request.text.bytes)

    def row_length(self, size: rule.Size) -> int:
        """Return the tokens in a row."""
        if self.request.settings.is_given("seq_length"):
            return self.request.settings["seq_length"]
        longest = self.start.model.max_seq_length if self.start.model else size.row_length
        return min(size.row_length, longest, self.request.text.longest_row)

    def batch_flags(self, size: rule.Size, tokens: float) -> Flags:
        """Size the updates of a run of so many tokens."""
        settings, row_length = self.request.settings, self.row_length(size)
        if settings.is_given("batch_size") or settings["batch_tokens"]:
            return {"batch_size": settings["batch_size"]}
        rows = rule.update_tokens(tokens) / row_length
        if settings.is_given("accumulation_steps"):
            return {"batch_size": max(1, round(rows / self.devices.shape.data / settings["accumulation_steps"]))}
        layers = self.start.model.require("layers_num") if self.start.model else size.depth
        return self.devices.batch_flags(rows, row_length, layers, size.width)

    def _fixed_size(self) -> rule.Size | None:
        """A given model takes the rows and rates of the rule's model of its width."""
        if (model := self.start.model) is not None:
            return min(rule.SIZES, key=lambda size: abs(size.width - model.require("hidden_size")))
        depth = self.request.settings["depth"]
        return rule.Size(depth) if depth else None

    def _allowed(self, size: rule.Size) -> rule.Size:
        """Shrink a model that is too large for the corpus or the devices, and take the nearest that they can split."""
        for_corpus = rule.largest_size(self.start.kind, rule.tokens_in(self.request.text.read_bytes))
        fitting = [one.depth for one in rule.SIZES if one.weights <= self.devices.most_weights]
        depth = min(size.depth, for_corpus.depth, max(fitting, default=1))
        stages, tensor = self.request.settings.build(ParallelConfig).stages, self.devices.shape.tensor
        splittable = (one for one in rule.SIZES if one.depth >= stages and one.flags["heads_num"] % tensor == 0)
        return min(splittable, key=lambda one: abs(one.depth - depth), default=rule.Size(depth))

    def _affordable_tokens(self, size: rule.Size) -> float:
        kind, hardware, row_length = self.start.kind, self.devices.hardware, self.row_length(size)
        model = self.start.model or read_model_config(f"fast/train_{kind}", **size.flags)
        model = dataclasses.replace(model, vocab_size=self.vocabulary(size), target=(rule.PROCESSORS[kind],))
        rows = self.batch_flags(size, size.best_tokens)["batch_size"]
        if hardware.device.type == "cpu":
            rows = min(rows, math.ceil(_TIMED_ACTIVATIONS / row_length / size.width))
        # One device does the timing, so it gets no more of the layers than it can hold.
        layers, layer_weights = model.require("layers_num"), 12 * model.require("hidden_size") ** 2
        timed = max(1, min(layers, int(self.devices.most_weights_on_one / layer_weights)))
        speed = guess_tokens_per_second(dataclasses.replace(model, layers_num=timed), hardware, row_length, rows)
        speed *= self.devices.speed_up * timed / layers
        return max(rule.LEAST_TOKENS, speed * _TRAINING_SHARE * self.request.seconds_left)
