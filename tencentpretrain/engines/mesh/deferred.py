"""Build a model on the meta device, and afterwards make any one weight exactly as an ordinary build would have.

The builder's writes to each weight are recorded instead of done. A random draw depends on all draws before it, so a
stand-in seed in torch's generator names the latest one, and the real state is worked out only when it is needed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_OVERWRITES = (aten.uniform_, aten.normal_, aten.zero_, aten.fill_, aten.copy_)
_FIRST_STAND_IN = 0xDEFE << 48


@dataclass
class _Write:
    """An operation in place on a view of a weight."""

    operation: Callable[[Tensor], object]
    view: Tensor  # On the meta device.
    after: "_Write | Tensor | None" = None
    """For a random one: the draw before it, or the generator's state."""
    state: Tensor | None = None
    """The generator's, once it has drawn this."""


class DeferredWeights(TorchDispatchMode):
    """Build the model inside this context, and ask for its values outside."""

    def __init__(self) -> None:
        super().__init__()
        self._writes: dict[torch.UntypedStorage, list[_Write]] = {}
        self._draws: list[_Write] = []

    def value(self, weight: Tensor) -> Tensor | None:
        """Make a weight on the host. None means that the builder computed it from others, which is not recorded."""
        if not weight.is_meta:
            return weight.detach()
        if (writes := self._writes.get(weight.untyped_storage())) is None:
            return None
        memory = torch.empty(weight.untyped_storage().nbytes() // weight.itemsize)
        for write in writes:
            self._perform(write, _view_like(write.view, memory))
        return _view_like(weight, memory)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_random = kwargs or {}, torch.Tag.nondeterministic_seeded in function.tags
        if function is aten.empty.memory_format and kwargs.get("dtype") in (None, torch.float32):
            weight = function(*args, **kwargs | {"device": "meta"})
            self._writes[weight.untyped_storage()] = []
            return weight
        is_in_place = function.overloadpacket.__name__.endswith("_") and isinstance(args[0], Tensor)
        if is_in_place and args[0].is_meta and args[0].untyped_storage() in self._writes:
            self._record(function, args[0], args[1:], kwargs, is_random and kwargs.get("generator") is None)
            return args[0]
        if is_random:
            torch.set_rng_state(self._state_after(self._latest_draw()))
        return function(*args, **kwargs)

    def _record(self, function: Any, view: Tensor, args: Any, kwargs: Any, is_random: bool) -> None:
        write = _Write(lambda values: function(values, *args, **kwargs), view)
        if is_random:
            write.after = self._latest_draw()
            torch.default_generator.manual_seed(_FIRST_STAND_IN + len(self._draws))
            self._draws.append(write)
        writes = self._writes[view.untyped_storage()]
        if function.overloadpacket in _OVERWRITES and view.nbytes == view.untyped_storage().nbytes():
            writes.clear()
        writes.append(write)

    def _latest_draw(self) -> _Write | Tensor:
        number = torch.initial_seed() - _FIRST_STAND_IN
        return self._draws[number] if 0 <= number < len(self._draws) else torch.get_rng_state()

    def _state_after(self, latest: _Write | Tensor | None) -> Tensor:
        undrawn = []
        while isinstance(latest, _Write) and latest.state is None:
            undrawn.append(latest)
            latest = latest.after
        for draw in reversed(undrawn):
            self._perform(draw, torch.empty_strided(draw.view.shape, draw.view.stride()))
        latest = undrawn[0] if undrawn else latest
        state = latest.state if isinstance(latest, _Write) else latest
        assert state is not None
        return state

    def _perform(self, write: _Write, values: Tensor) -> None:
        if write.after is not None:
            torch.set_rng_state(self._state_after(write.after))
        write.operation(values)
        if write.after is not None:
            write.state = torch.get_rng_state()


def _view_like(view: Tensor, memory: Tensor) -> Tensor:
    return memory.as_strided(view.shape, view.stride(), view.storage_offset())
