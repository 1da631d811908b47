"""The TensorRT adapter, through the life cycle that TensorRT documents."""

import concurrent.futures
import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
from support import cases, hosts, nodes, tensorrt_host
from support.compare import assert_matches
from support.tensorrt_host import CHAR, INT64, Context, HostError

from trt_plugins import native
from trt_plugins.onnx import graphs

pytestmark = pytest.mark.sanitized
FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = [
    (op.name, version)
    for op in native.op_table().values()
    for version in range(1, op.version + 1)
    if op.deployed
]
# The folder version_1 holds the first release's files, and nothing is added to it.
LATER_OPS = ("RoiPyramid", "Nms", "VolumeLookup", "TopScores")


def test_only_deployed_ops_have_creators():
    assert list(tensorrt_host.creators("cuda")) == VERSIONS


@pytest.mark.parametrize("name", cases.TABLE)
def test_life_cycle_over_a_range_of_shapes(name, device, dtype):
    for call in nodes.first_calls(name, 3, dtype, device):
        largest = nodes.grown(call, 3)
        layer = tensorrt_host.Layer(
            tensorrt_host.creators(device)[call.op, 1], call.attributes, call.types(), largest
        )
        identity = f"{native.DOMAIN} {call.op} {native.PLUGIN_VERSION}"
        assert layer.report.identity.decode() == f"{identity}, by {identity}"
        formats = 2 if call.features.dim() in (4, 5) else 1
        assert (layer.report.combinations, layer.report.tactics) == (3 * formats, 0)
        context = Context(layer.creator, layer.state)
        # The first call is not announced: the state alone must be enough for it.
        assert_matches(
            hosts.enqueue(layer, context, call, announce=False), nodes.run_guarded(call), exact=True
        )
        for types in (largest, nodes.grown(call, 1)):
            assert layer.outputs(types) == native.Node(call.op, call.attributes).infer(types)
            inputs = [
                (4 * torch.rand(shape, device=device)).to(getattr(torch, kind))
                for kind, shape in types
            ]
            other = nodes.NodeCall(call.op, call.attributes, inputs)
            assert_matches(
                hosts.enqueue(layer, context, other), nodes.run_guarded(other), exact=True
            )


def channels_last_for(dtype):
    return nodes.FEATURES_ONLY if dtype == torch.float32 else nodes.PADDED


@pytest.mark.parametrize("name", cases.TABLE)
def test_channels_last_formats(name, device, dtype):
    """With the linear ones above, these are all the combinations that a plugin accepts."""
    found = [
        call for call in nodes.first_calls(name, 24, dtype, device) if call.features.dim() in (4, 5)
    ]
    by_rank = {call.features.dim(): call for call in found}
    assert len(by_rank) == (2 if found[0].op.endswith(("ND", "Deconv")) else 1)
    for at, call in enumerate([*by_rank.values(), *found[: 8 if device == "cuda" else 1]]):
        call = nodes.with_epilogue(call, at) if at % 2 else call
        layer = hosts.build_layer(call, call.types(), channels_last_for(dtype), call.version())
        expected = nodes.run_guarded(call.to("cpu"), "plain")
        wanted = layer.layouts[len(call.inputs) :][: len(expected)]
        assert layer.report.output_formats[: len(expected)] == [
            tensorrt_host.format_of(layout, call.features.dim()) for layout in wanted
        ]
        actual = hosts.enqueue(layer, Context(layer.creator, layer.state), call, announce=at > 0)
        assert_matches(actual, expected, dtype, note=str(call))


@pytest.mark.parametrize("name", cases.TABLE)
def test_channels_last_workspace_covers_smaller_shapes(name, device, dtype):
    call = next(
        call for call in nodes.first_calls(name, 24, dtype, device) if call.features.dim() == 4
    )
    creator, layouts = (
        tensorrt_host.creators(device)[call.op, 1],
        call.layouts(channels_last_for(dtype)),
    )
    layers = [
        tensorrt_host.Layer(
            creator, call.attributes, call.types(), nodes.grown(call, step), layouts
        )
        for step in range(6)
    ]
    reserved = [layer.report.workspace for layer in layers]
    assert reserved == sorted(reserved)
    actual = hosts.enqueue(layers[1], Context(creator, layers[1].state), call)
    assert_matches(actual, nodes.run_guarded(call), dtype)


def test_failed_workspace_query_asks_for_more_than_any_gpu_has(capfd):
    """TensorRT would take 0 at its word, and the kernel would write past it."""
    weight = "float32", (1, 1, 3)
    usual, impossible = ([("float32", (1, 1, size)), weight] for size in (4, 0))
    layer = tensorrt_host.Layer(tensorrt_host.creators("cpu")["ConvND", 1], {}, usual, impossible)
    assert layer.report.workspace > 2**50 and "a spatial size of x" in capfd.readouterr().err


def test_formats_that_were_not_offered_are_refused(capfd):
    call = nodes.NodeCall("Correlation", {"shifts": (3, 3)}, [torch.zeros(1, 3, 4, 4).half()] * 2)
    creator, types = tensorrt_host.creators("cpu")["Correlation", 1], call.types()
    for layouts in ([nodes.PADDED, native.ROW_MAJOR], [native.CHANNELS_LAST] * 2):
        with pytest.raises(HostError, match="supportsFormatCombination refused"):
            tensorrt_host.Layer(creator, call.attributes, types, types, layouts)
    layer = hosts.build_layer(call)
    layer.layouts = [nodes.PADDED, native.ROW_MAJOR, nodes.PADDED]
    with pytest.raises(HostError, match="b has another layout than the first feature map"):
        hosts.enqueue(layer, Context(creator, layer.state), call)


def test_channels_last_state_has_a_field_that_the_first_release_refuses():
    """That release would read the tensors as linear."""
    call = nodes.NodeCall("CornerPool", {"mode": "top"}, [torch.zeros(1, 2, 3, 3)])
    linear, other = (
        {name for name, _, _ in hosts.build_layer(call, layout=layout).state}
        for layout in (native.ROW_MAJOR, nodes.FEATURES_ONLY)
    )
    assert other - linear == {"nonlinear"}


@pytest.mark.parametrize("thresholds", [(0.5,), (-1.0, 0.25, 2.0)])
def test_op_that_starts_with_boxes_takes_floats_and_gives_int32(thresholds, dtype):
    (creator,) = tensorrt_host.list_creators(tensorrt_host.host().host_probe_creators).values()
    scores = torch.tensor([-2, 0, 1, 3], dtype=dtype)
    call = nodes.NodeCall("Probe", {"thresholds": thresholds}, [torch.zeros(4, 4), scores])
    layer = tensorrt_host.Layer(creator, call.attributes, call.types(), call.types())
    (counts,) = hosts.enqueue(layer, Context(creator, layer.state), call)
    assert (layer.report.combinations, counts.dtype) == (3, torch.int32)
    assert counts.tolist() == (scores[:, None] > torch.tensor(thresholds)).sum(1).tolist()


def test_timing_cache_id_follows_the_attributes_alone():
    first, second = (
        nodes.NodeCall("CornerPool", {"mode": "top"}, [torch.zeros(1, 2, size, 3)])
        for size in (3, 4)
    )
    other = nodes.NodeCall("CornerPool", {"mode": "left"}, first.inputs)
    ids = [hosts.build_layer(call).report.cache_id for call in (first, second, other)]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize("host", hosts.HOSTS)
@pytest.mark.parametrize("name", cases.TABLE)
def test_empty_tensors(name, host, device):
    (call,) = nodes.first_calls(name, 1, device=device)
    ports = [native.op_table()[call.op].input(at).name for at in range(len(call.inputs))]
    kept = ("x", "levels") if call.op.startswith("Roi") else ("weight", "bias")
    empty = nodes.NodeCall(
        call.op,
        call.attributes,
        [x if port in kept else x[:0] for port, x in zip(ports, call.inputs, strict=True)],
    )
    run = hosts.opened(host, call)
    assert [y.shape for y in run(empty)] == [(0, *y.shape[1:]) for y in run(call)]


@pytest.mark.parametrize("name", cases.TABLE)
def test_two_contexts_on_two_threads(name, device):
    call = nodes.first_calls(name, 4, device=device)[-1]
    layer = hosts.build_layer(call)

    def work(scale):
        own = nodes.NodeCall(call.op, call.attributes, [call.inputs[0] * scale, *call.inputs[1:]])
        expected, context = nodes.run_guarded(own), Context(layer.creator, layer.state)
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for _ in range(30 if device == "cuda" else 3):
                assert_matches(hosts.enqueue(layer, context, own), expected, exact=True)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (1, -2)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases.TABLE)
def test_cuda_graph_capture_and_replay(name, dtype):
    for call in nodes.first_calls(name, 4, dtype, "cuda"):
        layer, graph = hosts.build_layer(call), torch.cuda.CUDAGraph()
        context, types = Context(layer.creator, layer.state), layer.outputs(call.types())
        outputs = [
            torch.empty(shape, dtype=getattr(torch, kind), device="cuda") for kind, shape in types
        ]
        workspace = torch.empty(layer.report.workspace, dtype=torch.uint8, device="cuda")
        with torch.cuda.graph(graph):
            addresses = [x.data_ptr() for x in call.inputs + outputs]
            context.enqueue(
                call.types(),
                types,
                addresses,
                workspace.data_ptr(),
                torch.cuda.current_stream().cuda_stream,
            )
        for _ in range(2):
            call.inputs[0].normal_()
            graph.replay()
            assert_matches(outputs, nodes.run_guarded(call), exact=True)


@pytest.mark.parametrize("name", cases.TABLE)
def test_damaged_state_is_refused(name, capfd):
    (call,) = nodes.first_calls(name, 1)
    layer = hosts.build_layer(call)
    damaged = [[]]
    for at, (key, kind, data) in enumerate(layer.state):
        before, after = layer.state[:at], layer.state[at + 1 :]
        flipped = bytes([data[0] ^ 1]) + data[1:]
        damaged += [
            before + after,
            [*before, (key, kind, flipped), *after],
            [*before, (key, kind, b""), *after],
        ]
    for state in damaged:
        with pytest.raises(HostError, match="createPlugin failed"):
            Context(layer.creator, state)
        assert f"[trt_plugins] {call.op}: " in capfd.readouterr().err
    assert_matches(
        hosts.enqueue(layer, Context(layer.creator, layer.state[::-1]), call),
        nodes.run_guarded(call),
        exact=True,
    )


def test_state_from_a_later_version_says_so(capfd):
    def fnv(data):
        value = 0xCBF29CE484222325
        for byte in data:
            value = (value ^ byte) * 0x100000001B3 % 2**64
        return value

    fields = [("mode", CHAR, b"top\0"), ("plugin_version", CHAR, b"3\0")]
    checksum = sum(fnv(b"CornerPool" + name.encode() + data) for name, _, data in fields) % 2**64
    with pytest.raises(HostError):
        Context(
            tensorrt_host.creators("cpu")["CornerPool", 1],
            [*fields, ("checksum", INT64, checksum.to_bytes(8, "little"))],
        )
    assert "plugin_version '3', but this library reads versions up to 2" in capfd.readouterr().err


@pytest.mark.parametrize(("op", "version"), VERSIONS)
def test_stored_files_and_states_still_give_the_same_results(op, version, device):
    """These fixtures stand for what users have stored. They are never written again."""
    folder = FIXTURES / (
        "later_version_1" if op in LATER_OPS and version == 1 else f"version_{version}"
    )
    model, stored = onnx.load(folder / f"{op}.onnx"), np.load(folder / f"{op}.npz")
    (node,) = model.graph.node
    inputs, expected = (
        [torch.from_numpy(stored[name]) for name in names] for names in (node.input, node.output)
    )
    assert_matches(hosts.run_session(hosts.session(model, device), inputs), expected)

    state = [
        (name, kind, bytes.fromhex(data))
        for name, kind, data in json.loads((folder / f"{op}.state.json").read_text())
    ]
    attributes = graphs.attributes_of(onnx_ir.from_proto(model).graph[0])
    call = nodes.NodeCall(op, attributes, inputs).to(device)
    layer = hosts.build_layer(call, call.types(), version=version)
    assert layer.state == state
    assert_matches(hosts.enqueue(layer, Context(layer.creator, state), call), expected)
