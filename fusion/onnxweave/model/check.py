"""A quick look at a model and its options. It reads no weights, and runs nothing."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import onnx
import onnx_ir as ir

from onnxweave.errors import Error, InvalidInput, Unsupported
from onnxweave.layout import name_in, source_file
from onnxweave.model import limits, protos
from onnxweave.model.folder import ModelFolder
from onnxweave.model.given import check_given, shared_out
from onnxweave.model.input_arrays import Input
from onnxweave.model.load import read_outline
from onnxweave.model.normalise import normalise
from onnxweave.model.sample_file import Sample, read_samples
from onnxweave.model.workspace import Workspace
from onnxweave.options import Options
from onnxweave.wording import option


class DeclaredInput(TypedDict):
    name: str
    type: str  # NumPy's name.
    dims: list[int | str | None] | None  # None if the model declares no rank.


def check_model(
    path: str | os.PathLike[str],
    *,
    max_nodes: int | None = None,
    max_depth: int | None = None,
    **options: Any,
) -> list[DeclaredInput]:
    """Raises what `optimize` would, as far as that shows at once. Returns the inputs to feed.

    A folder is checked as one that is to give a folder, and has the inputs of all its graphs.
    """
    chosen, path = Options.from_keywords(options), Path(path)
    if path.is_dir():
        graphs = check_folder(ModelFolder(path, chosen.file_name), chosen, max_nodes, max_depth)
    else:
        graphs = [_declared(source_file(path, chosen.file_name), max_nodes, max_depth)]
        _check_options(graphs[0], chosen, read_samples(chosen.inputs, is_glance=True))
    found: dict[object, DeclaredInput] = {}  # Two graphs may give one name different dimensions.
    values = (value for graph in graphs for value in graph if not value.is_initializer())
    for fed in filter(None, map(Input.of, values)):
        dims = [None if dim == "" else dim for dim in fed.dims] if fed.has_rank else None
        key = fed.name, fed.type_name, *fed.dims
        found.setdefault(key, {"name": fed.name, "type": fed.type_name, "dims": dims})
    return list(found.values())


def check_folder(
    source: ModelFolder,
    options: Options,
    max_nodes: int | None = None,
    max_depth: int | None = None,
) -> list[list[ir.Value]]:
    """Returns the inputs that each graph declares."""
    if source.config:
        source.config.fused([name_in(source.path, graph) for graph in source.graphs])
        if options.static:
            raise InvalidInput(
                f"{option('static')} fixes the sizes, and onnxruntime-genai needs those of both a"
                " prompt and a token: leave it out, or optimise the model's .onnx file alone",
                field="static",
            )
    graphs = [_declared(graph, max_nodes, max_depth) for graph in source.graphs]
    samples = read_samples(options.inputs, is_glance=True)
    shares = [*shared_out(graphs, options, samples)] if graphs[1:] else [(options, [*samples])]
    for graph, inputs, (share, own) in zip(source.graphs, graphs, shares, strict=True):
        with naming_graph(source, graph):
            _check_options(inputs, share, {name: samples[name] for name in own})
    return graphs


@contextmanager
def naming_graph(source: ModelFolder, graph: Path) -> Iterator[None]:
    """An error says which graph it concerns, if there are several."""
    try:
        yield
    except Error as error:
        if source.graphs[1:]:
            error.args = (f"{name_in(source.path, graph)}: {error}",)
        raise


def _check_options(
    inputs: Sequence[ir.Value], options: Options, samples: Mapping[str, Sample]
) -> None:
    given, dims = check_given(inputs, options, samples), options.dims_by_case[0]
    for fed in given.described([value for value in inputs if not value.is_initializer()], {}):
        least = [dims.get(dim, 1) if isinstance(dim, str) else dim for dim in fed.dims]
        if (count := limits.span(given.shapes.get(fed.name, least))) > limits.MOST_INPUT_ELEMENTS:
            raise Unsupported(
                f"input {fed.name!r} would have at least {count:,} elements, over the limit of"
                f" {limits.MOST_INPUT_ELEMENTS:,}: give smaller sizes",
                field="shape" if fed.name in given.shapes else "dim",
            )


def _declared(path: Path, max_nodes: int | None, max_depth: int | None) -> list[ir.Value]:
    """The inputs of a model that is within the limits, as a job would see them."""
    proto = read_outline(path, max_nodes)
    limits.check_declared_inputs(proto)
    depth = max(_depth(nodes) for nodes in (proto.graph.node, *(f.node for f in proto.functions)))
    if max_depth is not None and depth > max_depth:
        raise InvalidInput(f"{path} nests subgraphs {depth} deep, over the limit of {max_depth}")
    bare = onnx.ModelProto(ir_version=proto.ir_version, graph={"input": proto.graph.input})
    weights = [*proto.graph.initializer, *(each.values for each in proto.graph.sparse_initializer)]
    for tensor in weights:
        bare.graph.initializer.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    for value in bare.graph.input:
        _open_maps(value.type)
    return list(normalise(bare, Workspace(path.parent)).graph.inputs)  # This writes nothing.


def _open_maps(kind: onnx.TypeProto) -> None:
    """A map is fed as a vector of its values, and only the nodes tell how many there are."""
    if (field := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
        _open_maps(getattr(kind, field).elem_type)
    elif dtype := kind.map_type.value_type.tensor_type.elem_type:
        kind.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, [None]))


def _depth(nodes: Iterable[onnx.NodeProto]) -> int:
    return max((1 + _depth(g.node) for node in nodes for g in protos.subgraphs(node)), default=0)
