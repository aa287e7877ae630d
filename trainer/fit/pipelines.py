"""What a `tf.data` pipeline is made of, found without running it."""

import gc
import sys
from dataclasses import dataclass
from typing import Any

from .kinds import is_a, package_of

_BOOKKEEPING = ("_variant_tensor", "_graph_attr", "_options", "_name", "_metadata", "_self_", "_tf_api")
_SPEED_SETTINGS = ("_num_parallel", "_deterministic", "_use_inter_op")


@dataclass(frozen=True)
class PythonCall:
    """A function of the script that the pipeline calls as it runs."""

    function: Any


@dataclass(frozen=True)
class UnseededSplit:
    """A part of a shuffled data set, which is another part in each process."""


def parts_of_pipeline(value: Any) -> list[Any] | None:
    """Returns what decides the output of one of TensorFlow's objects, or None for any other object."""
    if is_a(value, "DatasetV2"):
        return _parts_of_dataset(value)
    if package_of(value) != "tensorflow":
        return None
    if is_a(value, "StructuredFunctionWrapper"):
        return _parts_of_function(value.function)
    if is_a(value, "DistributedDatasetInterface"):
        return [getattr(value, name, None) for name in ("_original_dataset", "_dataset_fn")]
    if is_a(value, "_GeneratorState"):
        return [value._generator]
    if is_a(value, "EagerFunc"):
        return [value._func]
    if is_a(value, "DType", "TensorShape", "TypeSpec"):
        return [repr(value)]
    if is_a(value, "RaggedTensor"):
        return [value.flat_values, value.nested_row_splits]
    if is_a(value, "SparseTensor"):
        return [value.indices, value.values, value.dense_shape]
    if is_a(value, "Tensor") and not (is_a(value, "EagerTensor") and value.dtype.is_numpy_compatible):
        return _table_content(value) if is_a(value, "EagerTensor") and value.dtype.name == "resource" else []
    return None


def has_cache(data: Any) -> bool:
    return is_a(data, "DatasetV2") and (is_a(data, "CacheDataset") or any(map(has_cache, data._inputs())))


def _parts_of_dataset(dataset: Any) -> list[Any]:
    left_out: tuple[str, ...] = (*_BOOKKEEPING, *_SPEED_SETTINGS)
    if is_a(dataset, "_PrefetchDataset"):
        left_out += ("_buffer_size",)
    if is_a(dataset, "_ShuffleDataset"):
        left_out += ("_seed",)  # Another order is the same data, unless a part of it is taken.
    fields = {name: value for name, value in vars(dataset).items() if not name.startswith(left_out)}
    parts: list[Any] = [type(dataset).__name__, fields]
    if is_a(dataset, "_TakeDataset", "_SkipDataset", "_ShardDataset", "_FilterDataset"):
        seeds = _shuffle_seeds(dataset)
        parts += [seeds, UnseededSplit() if (0, 0) in seeds else None]
    return parts


def _shuffle_seeds(dataset: Any) -> list[tuple[int, int]]:
    own = [(int(dataset._seed), int(dataset._seed2))] if is_a(dataset, "_ShuffleDataset") else []
    return own + [seeds for source in dataset._inputs() for seeds in _shuffle_seeds(source)]


def _parts_of_function(function: Any) -> list[Any]:
    graph = function.graph.as_graph_def()
    library = {each.signature.name: each for each in graph.library.function}
    variables = {id(variable.handle): variable for variable in function.graph.variables}
    captured = [variables.get(id(tensor), tensor) for tensor in function.captured_inputs]
    return [_operations(graph.node, [], library), captured]


def _operations(nodes: Any, arguments: list[str], library: dict[str, Any]) -> list[Any]:
    """Lists a graph's operations, with numbers in place of the names that TensorFlow made up."""
    numbers = {name: number for number, name in enumerate([*arguments, *(node.name for node in nodes)])}
    operations: list[Any] = []
    for node in nodes:
        inputs = [name.lstrip("^").partition(":") for name in node.input]
        operations += [node.op, ascii([(numbers.get(name), output) for name, _, output in inputs])]
        for name, value in sorted(node.attr.items()):
            if name == "token":
                functions = sys.modules["tensorflow.python.ops.script_ops"]._py_funcs._funcs
                operations.append(PythonCall(functions.get(value.s.decode())))
            elif called := [value.func] if value.HasField("func") else value.list.func:
                for body in (library[each.name] for each in called):
                    names = [argument.name for argument in body.signature.input_arg]
                    operations.append(_operations(body.node_def, names, library))
            elif value.HasField("tensor") and value.tensor.string_val:
                operations.append(list(value.tensor.string_val))
            elif not name.startswith(("_", "metadata", "shared_name", "config_proto")):
                operations.append(value.SerializeToString(deterministic=True).hex())
    return operations


def _table_content(handle: Any) -> list[Any]:
    """Reads a look-up table, such as a vocabulary. Only the object that owns the handle knows its types."""
    for owner in gc.get_referrers(handle):
        fields = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
        if "_key_dtype" in fields and "_value_dtype" in fields:
            table = sys.modules["tensorflow"].raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=fields["_key_dtype"], Tvalues=fields["_value_dtype"]
            )
            return [ascii(sorted(zip(*(column.numpy().tolist() for column in table), strict=True)))]
    return []
