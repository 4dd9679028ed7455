"""What the modules near a failure take and give, for the rules that derive mistakes from them."""

from collections import ChainMap
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from refzoo.goldens.candidates.shapes import overlap
from refzoo.goldens.judge.replay import Replay
from refzoo.goldens.record.keys import is_choices, split_key
from refzoo.goldens.record.measures import error_of
from refzoo.goldens.record.runs import UNSEEN

from .explanations import Explanation


class Recording:
    """It must be made, and used, while the replay computes exactly. Its tensors have their batch axis."""

    def __init__(self, replay: Replay, key: str, paths: Collection[str]) -> None:
        """`key` is the failure's, and only the modules at `paths` are recorded."""
        self.key = key
        self.paths = paths
        self.run = replay.run
        self.given = replay.given(key, replay.exact[key])
        self.inputs: dict[str, tuple[object, ...]] = {}
        self.own_outputs: dict[str, Tensor] = {}  # before the port's take their place
        self.finished_before: dict[str, int] = {}  # how many of the outputs there were when a module was called
        self.twins: list[Explanation] = []  # how near each other tensor of the run is to the failing one
        self._recorded: dict[str, Tensor] = {}
        self.outputs: ChainMap[str, Tensor] = ChainMap({}, self._recorded)  # A trial's outputs hide the recorded ones.

        earlier = set(replay.order[: replay.order.index(key)])
        right_tensors = {name: values for name, values in replay.tensors.items() if name in earlier}
        Replay(self.run, right_tensors, replay.arithmetic).trace(self._compare)
        with self._watching_inputs():
            replay.trace(self._record)

    def start_trial(self) -> None:
        self.outputs.maps[0].clear()

    def follow_trial(self, key: str, output: Tensor) -> None:
        if key in self._recorded:
            self.outputs[key] = output[None]

    def keys_before(self, key: str) -> list[str]:
        """The keys of its pass that had finished when the module was called."""
        prefix, _ = split_key(key)
        return [other for other in list(self._recorded)[: self.finished_before[key]] if split_key(other)[0] == prefix]

    @contextmanager
    def _watching_inputs(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path in self.paths:
                module = self.run.root.get_submodule(path)
                stack.enter_context(module.register_forward_pre_hook(partial(self._record_input, path)))
            yield

    def _record_input(self, path: str, module: nn.Module, arguments: tuple[object, ...]) -> None:
        if self.run.prefix != UNSEEN:
            self.inputs[self.run.prefix + path] = arguments
            self.finished_before[self.run.prefix + path] = len(self._recorded)

    def _record(self, key: str, output: Tensor, forced: Tensor) -> None:
        if split_key(key)[1] in self.paths:
            self.own_outputs[key] = output[None]
            self._recorded[key] = forced[None]

    def _compare(self, key: str, output: Tensor, forced: Tensor) -> None:
        """It sees a run that follows the port only while that is right."""
        if key == self.key or is_choices(key) or not output.ndim:
            return
        is_same_module = split_key(key)[1] == split_key(self.key)[1]
        may_be_last_row = is_same_module or split_key(key)[0] == split_key(self.key)[0]
        if output.numel() != self.given.numel() and not may_be_last_row:
            return
        found = overlap(key, self.given, output.shape)
        if found:
            what = "a stale tensor" if is_same_module else "another tensor in its place"
            error = error_of(key, found.values, output[found.region])
            self.twins.append(Explanation(f"{what}: it equals {key}", error))
