"""Matches a file's inputs and outputs with the task's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from qualify.graph.outline import Declared, Outline
from qualify.portable.runners.script import Binding
from qualify.reference.call_facts import Tensor

_CHANNELS = (1, 3)


def _turned(tensor: Tensor, value: Declared) -> bool:
    """Whether one has a picture's channels first, and the other last."""
    if not len(tensor.dims) == len(value.dims or ()) == 4 or value.dims is None:
        return False
    return any(
        tensor.axes[ours] is None
        and value.dims[theirs] == tensor.dims[ours] in _CHANNELS
        and value.dims[theirs] not in (value.dims[ours], tensor.dims[theirs])
        for ours, theirs in ((1, 3), (3, 1))
    )


@dataclass(frozen=True)
class Signature:
    graph: Outline
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    names: dict[str, str]
    ranges: dict[str, tuple[int, int]]
    sums: dict[str, str]  # What an axis of a loop comes to in each call. Like sums are equal.

    @cached_property
    def binding(self) -> Binding:
        def matched(ours: dict[str, Tensor], theirs: dict[str, Declared]) -> dict[str, str]:
            needed = [name for name, tensor in ours.items() if not tensor.implied]
            if len(needed) == len(theirs) == 1 and not self.names.keys() & ours:
                return dict(zip(needed, theirs))
            mapped = {name: self.names.get(name, name) for name in ours}
            return {name: target for name, target in mapped.items() if target in theirs}

        graph = self.graph
        return Binding(matched(self.inputs, graph.inputs), matched(self.outputs, graph.outputs))

    def _pairs(self, side: str) -> Iterator[tuple[str, Tensor, Declared]]:
        for ours, theirs in getattr(self.binding, side).items():
            yield theirs, getattr(self, side)[ours], getattr(self.graph, side)[theirs]

    def name_problems(self) -> Iterator[str]:
        binding = self.binding
        for side in ("inputs", "outputs"):
            bound = getattr(binding, side)
            spare = [n for n in getattr(self.graph, side) if n not in bound.values()]
            missing = [n for n, t in getattr(self, side).items() if n not in bound and not t.inert]
            for name in missing:
                fix = "Export it again with that one."
                if spare:
                    fix = (
                        f"If it is among {', '.join(spare)}, "
                        f'set names = {{ {name} = "{spare[0]}" }}.'
                    )
                yield f"the file has no {side[:-1]} {self.names.get(name, name)!r}. {fix}"
            if side == "inputs" and spare and not missing:
                yield f"the file needs {', '.join(spare)}, which the task does not give"

    def other_tensors(self) -> Iterator[str]:
        """Where the file declares another kind of tensor, so that running it would mean nothing."""
        for side in ("inputs", "outputs"):
            for name, tensor, value in self._pairs(side):
                ours = [axis or size for axis, size in zip(tensor.axes, tensor.dims)]
                dims = ours if value.dims is None else value.dims
                # An output's undeclared axis may vary, so only an input's sizes are certain.
                sizes = [(a, b) for a, b in zip(ours, dims) if side == "inputs"]
                unequal = any(type(a) is type(b) is int and a != b for a, b in sizes)
                truncates = "float" in tensor.dtype and "float" not in value.dtype
                if len(dims) != len(ours) or unequal or truncates or _turned(tensor, value):
                    yield f"{name} is {value.dtype} {dims}; PyTorch's is {tensor.dtype} {ours}"

    def options_that_fit(self) -> dict[str, object]:
        """The options of a picture's task under which its inputs are the file's."""
        found: dict[str, object] = {}
        for _, tensor, value in self._pairs("inputs"):
            if len(tensor.dims) == 4 and (tensor.dtype == "uint8") != (value.dtype == "uint8"):
                found["pixels"] = "uint8" if value.dtype == "uint8" else "normalised"
            if _turned(tensor, value):
                found["channels_last"] = tensor.dims[1] in _CHANNELS
        if "pixel_mask" in self.inputs.keys() - self.binding.inputs.keys():
            found["pixel_mask"] = False
        return found

    def fixed_sizes(self) -> dict[str, object]:
        """The ranges that the file's fixed dimensions allow, where they are not the entry's."""
        found: dict[str, object] = {}
        for _, tensor, value in self._pairs("inputs"):
            axes, sizes = tensor.axes, tensor.dims
            if len(axes) == 4 and (_turned(tensor, value) or not any(axes[1:])):
                first = sizes[1] in _CHANNELS
                named = dict(zip(("batch", *[None] * first, "height", "width"), sizes))
                axes = ("batch", *[None] * (first != _turned(tensor, value)), "height", "width")
                sizes = tuple(named.get(axis, 0) for axis in axes)
            for axis, size, dim in zip(axes, sizes, value.dims or ()):
                own = self.ranges.get(axis or "", (size, size))
                if axis and isinstance(dim, int) and own != (dim, dim):
                    found[axis] = [dim, dim]
        return found

    def dtype_problems(self) -> Iterator[str]:
        for name, tensor, value in (*self._pairs("inputs"), *self._pairs("outputs")):
            allowed = {tensor.dtype}
            if tensor.dtype == "float32":
                allowed |= {"float16", "bfloat16"}
            elif tensor.dtype in ("int64", "int32") or "mask" in name:
                allowed |= {"int64", "int32", *(["bool"] if "mask" in name else [])}
            if value.dtype not in allowed:
                yield f"{name} is {value.dtype}; PyTorch's is {tensor.dtype}"

    def frozen_axes(self) -> Iterator[str]:
        axes = self.ranges
        for name, tensor, value in (*self._pairs("inputs"), *self._pairs("outputs")):
            alike = len(value.dims or ()) == len(tensor.axes) and not _turned(tensor, value)
            dims = value.dims if alike else None
            for at, (axis, dim) in enumerate(zip(tensor.axes, dims or ())):
                if axis in axes and isinstance(dim, int) and axes[axis] != (dim, dim):
                    low, high = axes[axis]
                    yield (
                        f"{name}: axis {at} is fixed at {dim}, "
                        f"but {axis} must serve {low} to {high}"
                    )

    def tied_axes(self) -> Iterator[str]:
        """TensorRT requires input axes that share a name to be equal."""
        meanings: dict[str, set[str]] = {}
        for _, tensor, value in self._pairs("inputs"):
            for axis, size, dim in zip(tensor.axes, tensor.dims, value.dims or ()):
                if dim and isinstance(dim, str):
                    meanings.setdefault(dim, set()).add(axis or f"a fixed {size}")
        for dim, axes in meanings.items():
            if len({self.sums.get(axis, axis) for axis in axes}) > 1:
                yield f"{' and '.join(sorted(axes))} share the name {dim!r}. Give each its own."

    def false_shapes(self, shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, bool]]:
        """Where one call contradicts the declaration, and whether only a reused name does."""
        named: dict[int | str, int] = {}
        for theirs in self.binding.inputs.values():
            named.update(zip(self.graph.inputs[theirs].dims or (), shapes[theirs]))
        input_axes = {axis for tensor in self.inputs.values() for axis in tensor.axes}
        for ours, theirs in self.binding.outputs.items():
            dims, actual = self.graph.outputs[theirs].dims, shapes.get(theirs)
            if dims is None or actual is None:
                continue
            claim = f"{theirs} is declared as {dims}, but a run returned {list(actual)}"
            if len(dims) != len(actual):
                yield claim, False
                continue
            for dim, size, axis in zip(
                dims, actual, (*self.outputs[ours].axes, *[None] * len(dims))
            ):
                if isinstance(dim, int) and dim != size:
                    yield claim, False
                elif isinstance(dim, str) and dim and named.get(dim, size) != size:
                    # Exporters commonly call both the samples and the frames "time".
                    if axis and axis not in input_axes:
                        yield f"{theirs} reuses the input's axis name {dim!r} for its {axis}.", True
                    else:
                        yield f"{claim} while {dim} was {named[dim]}", False

    def ignored_inputs(self) -> Iterator[str]:
        for name, tensor, _ in self._pairs("inputs"):
            if name in self.graph.unread_inputs and not tensor.inert:
                yield f"no output depends on {name}, although PyTorch's do"

    def declares_dynamic_batch(self) -> bool:
        firsts = [(value.dims or [""])[0] for _, _, value in self._pairs("inputs")]
        return all(isinstance(dim, str) for dim in firsts)

    def dims_at(self, shape: dict[str, int]) -> dict[str, list[int]]:
        """The dimensions of each of the file's inputs, for a batch of this shape."""
        return {theirs: tensor.dims_at(shape) for theirs, tensor, _ in self._pairs("inputs")}

    def unbound_outputs(self) -> list[str]:
        bound = self.binding.outputs.values()
        return [name for name in self.graph.outputs if name not in bound]

    def is_dynamic(self, name: str) -> bool:
        return any(isinstance(dim, str) for dim in self.graph.inputs[name].dims or [""])
