"""Matches a file's declared inputs and outputs with the task's, and lists where they disagree.

A `Tensor` is what PyTorch takes or gives, under the task's name. A `Declared` is what the ONNX
file says of one of its own tensors. Each of its dimensions is a number, or a name if it is dynamic.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

from qualify.graph.outline import Declared, Outline
from qualify.portable.runners.script import Binding
from qualify.reference.call_facts import Tensor

_CHANNEL_COUNTS = (1, 3)  # Of grey and colour pictures.
_PICTURE_RANK = 4


class _Match(NamedTuple):
    """One of the task's tensors, and the file's tensor that stands for it."""

    file_name: str
    tensor: Tensor
    declared: Declared

    @property
    def swaps_channels(self) -> bool:
        """Whether one side has a picture's channels first, and the other has them last."""
        sizes, dims = self.tensor.dims, self.declared.dims
        if dims is None or not len(sizes) == len(dims) == _PICTURE_RANK:
            return False
        return any(
            self.tensor.axes[in_task] is None
            and dims[in_file] == sizes[in_task] in _CHANNEL_COUNTS
            and dims[in_file] not in (dims[in_task], sizes[in_file])
            for in_task, in_file in ((1, 3), (3, 1))
        )


@dataclass(frozen=True)
class Signature:
    """One file's inputs and outputs beside the task's. Each check yields a line for each fault."""

    graph: Outline
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    names: dict[str, str]  # The task's name -> the file's, where they differ.
    ranges: dict[str, tuple[int, int]]  # The least and greatest size of each axis.
    sums: dict[str, str]  # A formula for each axis of a loop. Axes with one formula are equal.

    @cached_property
    def binding(self) -> Binding:
        """The file's name for each of the task's tensors that it has."""
        return Binding(
            self._matched(self.inputs, self.graph.inputs),
            self._matched(self.outputs, self.graph.outputs),
        )

    def _matched(self, tensors: dict[str, Tensor], declared: dict[str, Declared]) -> dict[str, str]:
        needed = [name for name, tensor in tensors.items() if not tensor.implied]
        is_renamed = self.names.keys() & tensors
        if len(needed) == len(declared) == 1 and not is_renamed:
            return dict(zip(needed, declared))  # A sole tensor matches whatever its name.
        file_names = {name: self.names.get(name, name) for name in tensors}
        return {name: in_file for name, in_file in file_names.items() if in_file in declared}

    @property
    def _input_matches(self) -> list[_Match]:
        return [
            _Match(in_file, self.inputs[name], self.graph.inputs[in_file])
            for name, in_file in self.binding.inputs.items()
        ]

    @property
    def _output_matches(self) -> list[_Match]:
        return [
            _Match(in_file, self.outputs[name], self.graph.outputs[in_file])
            for name, in_file in self.binding.outputs.items()
        ]

    def name_problems(self) -> Iterator[str]:
        """The task's tensors that the file lacks, and the file's inputs that the task lacks."""
        binding = self.binding
        spare_inputs = [name for name in self.graph.inputs if name not in binding.inputs.values()]
        missing_inputs = list(self._missing("input", self.inputs, binding.inputs, spare_inputs))
        yield from missing_inputs
        if spare_inputs and not missing_inputs:
            yield f"the file needs {', '.join(spare_inputs)}, which the task does not give"
        yield from self._missing("output", self.outputs, binding.outputs, self.unbound_outputs())

    def _missing(
        self, side: str, tensors: dict[str, Tensor], bound: dict[str, str], spare: list[str]
    ) -> Iterator[str]:
        for name, tensor in tensors.items():
            if name in bound or tensor.inert:
                continue
            fix = "Export it again with that one."
            if spare:
                fix = f'If it is among {", ".join(spare)}, set names = {{ {name} = "{spare[0]}" }}.'
            yield f"the file has no {side} {self.names.get(name, name)!r}. {fix}"

    def other_tensors(self) -> Iterator[str]:
        """Where the file declares another kind of tensor, so that running it would mean nothing."""
        for match in self._input_matches:
            yield from _other_kind(match, sizes_are_certain=True)
        for match in self._output_matches:  # An output's undeclared axis may vary.
            yield from _other_kind(match, sizes_are_certain=False)

    def options_that_fit(self) -> dict[str, object]:
        """The options of an image task under which its inputs would be the file's."""
        options: dict[str, object] = {}
        for match in self._input_matches:
            tensor, takes_bytes = match.tensor, match.declared.dtype == "uint8"
            if len(tensor.dims) == _PICTURE_RANK and takes_bytes != (tensor.dtype == "uint8"):
                options["pixels"] = "uint8" if takes_bytes else "normalised"
            if match.swaps_channels:
                options["channels_last"] = tensor.dims[1] in _CHANNEL_COUNTS
        if "pixel_mask" in self.inputs and "pixel_mask" not in self.binding.inputs:
            options["pixel_mask"] = False
        return options

    def fixed_sizes(self) -> dict[str, object]:
        """The range of each axis that the file fixes, where that is not the entry's range."""
        ranges: dict[str, object] = {}
        for match in self._input_matches:
            for (axis, size), dim in zip(_axes_in_file(match), match.declared.dims or ()):
                wanted = self.ranges.get(axis or "", (size, size))
                if axis and isinstance(dim, int) and wanted != (dim, dim):
                    ranges[axis] = [dim, dim]
        return ranges

    def dtype_problems(self) -> Iterator[str]:
        """The tensors whose type in the file cannot hold PyTorch's values."""
        for name, tensor, declared in (*self._input_matches, *self._output_matches):
            allowed = {tensor.dtype}
            if tensor.dtype == "float32":
                allowed |= {"float16", "bfloat16"}
            elif "mask" in name:
                allowed |= {"int64", "int32", "bool"}
            elif tensor.dtype in ("int64", "int32"):
                allowed |= {"int64", "int32"}
            if declared.dtype not in allowed:
                yield f"{name} is {declared.dtype}; PyTorch's is {tensor.dtype}"

    def frozen_axes(self) -> Iterator[str]:
        """The axes that must serve a range, and that the file fixes at one size."""
        for match in (*self._input_matches, *self._output_matches):
            axes, dims = match.tensor.axes, match.declared.dims or ()
            if len(dims) != len(axes) or match.swaps_channels:
                continue
            for index, (axis, dim) in enumerate(zip(axes, dims)):
                if axis in self.ranges and isinstance(dim, int) and self.ranges[axis] != (dim, dim):
                    low, high = self.ranges[axis]
                    yield (
                        f"{match.file_name}: axis {index} is fixed at {dim}, "
                        f"but {axis} must serve {low} to {high}"
                    )

    def tied_axes(self) -> Iterator[str]:
        """Different input axes with one name in the file. TensorRT requires those to be equal."""
        axes_by_name: dict[str, set[str]] = {}
        for _, tensor, declared in self._input_matches:
            for axis, size, dim in zip(tensor.axes, tensor.dims, declared.dims or ()):
                if dim and isinstance(dim, str):
                    axes_by_name.setdefault(dim, set()).add(axis or f"a fixed {size}")
        for dim, axes in axes_by_name.items():
            if len({self.sums.get(axis, axis) for axis in axes}) > 1:
                yield f"{' and '.join(sorted(axes))} share the name {dim!r}. Give each its own."

    def false_shapes(self, shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, bool]]:
        """Where the `shapes` of one call, by the file's names, contradict what the file declares.

        Yields a line, and True if the contradiction is harmless because a name was only reused.
        """
        sizes_by_name: dict[int | str, int] = {}
        for name, _, declared in self._input_matches:
            sizes_by_name.update(zip(declared.dims or (), shapes[name]))
        input_axes = {axis for tensor in self.inputs.values() for axis in tensor.axes}
        for name, tensor, declared in self._output_matches:
            dims, actual = declared.dims, shapes.get(name)
            if dims is None or actual is None:
                continue
            claim = f"{name} is declared as {dims}, but a run returned {list(actual)}"
            if len(dims) != len(actual):
                yield claim, False
                continue
            for dim, size, axis in zip_longest(dims, actual, tensor.axes[: len(dims)]):
                if isinstance(dim, int) and dim != size:
                    yield claim, False
                elif isinstance(dim, str) and dim and sizes_by_name.get(dim, size) != size:
                    # Exporters commonly call both the samples and the frames "time".
                    if axis and axis not in input_axes:
                        yield f"{name} reuses the input's axis name {dim!r} for its {axis}.", True
                    else:
                        yield f"{claim} while {dim} was {sizes_by_name[dim]}", False

    def ignored_inputs(self) -> Iterator[str]:
        """The inputs that matter to PyTorch, and that reach no output of the file."""
        for name, tensor, _ in self._input_matches:
            if name in self.graph.unread_inputs and not tensor.inert:
                yield f"no output depends on {name}, although PyTorch's do"

    def declares_dynamic_batch(self) -> bool:
        """Whether the first axis of every input is dynamic in the file."""
        first_dims = [(match.declared.dims or [""])[0] for match in self._input_matches]
        return all(isinstance(dim, str) for dim in first_dims)

    def dims_at(self, shape: dict[str, int]) -> dict[str, list[int]]:
        """The dimensions of each of the file's inputs, for a batch of this shape."""
        return {name: tensor.dims_at(shape) for name, tensor, _ in self._input_matches}

    def unbound_outputs(self) -> list[str]:
        """The file's outputs that the task does not name."""
        bound = self.binding.outputs.values()
        return [name for name in self.graph.outputs if name not in bound]

    def is_dynamic(self, name: str) -> bool:
        """Whether the file's input of this name has a dynamic axis, or no declared shape."""
        return any(isinstance(dim, str) for dim in self.graph.inputs[name].dims or [""])


def _other_kind(match: _Match, sizes_are_certain: bool) -> Iterator[str]:
    """A line if the file's tensor differs in rank, in a fixed size, or in holding fractions."""
    name, tensor, declared = match
    wanted = [axis or size for axis, size in zip(tensor.axes, tensor.dims)]
    dims = wanted if declared.dims is None else declared.dims
    has_other_size = sizes_are_certain and any(
        type(size) is type(dim) is int and size != dim for size, dim in zip(wanted, dims)
    )
    truncates = "float" in tensor.dtype and "float" not in declared.dtype
    if len(dims) != len(wanted) or has_other_size or truncates or match.swaps_channels:
        yield f"{name} is {declared.dtype} {dims}; PyTorch's is {tensor.dtype} {wanted}"


def _axes_in_file(match: _Match) -> list[tuple[str | None, int]]:
    """Each axis of an input with PyTorch's size along it, in the order that the file has them.

    A picture's sides are named even where the task fixes them, so that `axes` can set them.
    """
    axes, sizes = match.tensor.axes, match.tensor.dims
    is_picture = len(axes) == _PICTURE_RANK and (match.swaps_channels or not any(axes[1:]))
    if not is_picture:
        return list(zip(axes, sizes))
    channels_first, channels_last = ("batch", None, "height", "width"), ("batch", "height", "width")
    first_in_task = sizes[1] in _CHANNEL_COUNTS
    first_in_file = first_in_task != match.swaps_channels
    size_of = dict(zip(channels_first if first_in_task else channels_last, sizes))
    in_file = channels_first if first_in_file else channels_last
    return [(axis, size_of.get(axis, 0)) for axis in in_file]
