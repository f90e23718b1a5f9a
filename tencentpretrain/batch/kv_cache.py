"""The keys and values that generation keeps, so that each new token costs one row of work.

Shapes: B sequences, g key-value heads of width d, T tokens of one pass, K keys so far.
"""

import torch
from torch import Tensor


class Cache:
    """Attention blocks take their slots in the order in which they run, so a shared layer gets one per use."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.width = 0
        """The longest sequence so far, with the tokens of the current pass."""
        self.is_continuing = False
        """False while the prompts are read. After that, each pass holds one token per sequence."""
        self._own: list[Tensor] = []  # [B, 2g, capacity, d]
        self._memories: list[Tensor] = []  # [B, 2g, K, d], of the encoder's output.

    def begin_pass(self, lengths: Tensor, positions: Tensor, width: int) -> None:
        """Note where the next pass's tokens belong, and hand out the slots from the first again."""
        self.is_continuing, self.width = bool(self._own), width
        self._count, self._positions = len(lengths), positions
        self._sequences = torch.repeat_interleave(lengths).to(positions.device)
        self._own_used = self._memories_used = 0

    def extend(self, pairs: Tensor) -> Tensor:
        """Store keys and values [T, 2g, d], and return all so far as [B, K, 2g, d]."""
        if self._own_used == len(self._own):
            self._own.append(pairs.new_zeros(self._count, pairs.shape[1], self.capacity, pairs.shape[2]))
        slot, self._own_used = self._own[self._own_used], self._own_used + 1
        slot[self._sequences, :, self._positions] = pairs
        return slot[:, :, : self.width].transpose(1, 2)

    def remember(self, pairs: Tensor) -> None:
        """Store a block's keys and values [B, K, 2g, d] of the encoder's output."""
        self._memories.append(pairs.transpose(1, 2).contiguous())

    def recall(self, width: int) -> Tensor:
        """Return what this block gave to `remember`, cut to `width` keys."""
        self._memories_used += 1
        return self._memories[self._memories_used - 1][:, :, :width].transpose(1, 2)

    def select(self, sequences: Tensor) -> None:
        """Go on with these sequences, which may repeat."""
        for number, slot in enumerate(self._own):
            kept = slot[sequences, :, : self.width]
            if len(sequences) > len(slot):
                slot = slot.new_zeros(len(sequences), *slot.shape[1:])
            self._own[number] = slot[: len(sequences)]
            self._own[number][:, :, : self.width] = kept
        self._memories = [memory[sequences] for memory in self._memories]
