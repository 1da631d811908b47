"""The converters for Torch-TensorRT. Only the last test needs it, and TensorRT's builder.

tests/test_tensorrt.py has NVIDIA's lean runtimes create the plugins for the same graphs.
"""

import importlib.util

import pytest
import torch
from support import graph_calls, hosts, nodes
from support.compare import as_list, assert_matches

import trt_plugins
from trt_plugins import native, ops
from trt_plugins.exporting import torch_trt


class WithPlugins(torch.fx.Interpreter):
    """Runs a graph. Each of our nodes goes, as its converter describes it, to the TensorRT adapter."""

    def call_function(self, target, args, kwargs):
        if getattr(target, "namespace", None) != native.DOMAIN:
            return super().call_function(target, args, kwargs)
        call = torch_trt.plugin_call(target, args, kwargs)
        inputs = [x.contiguous() for x in call.inputs]
        outputs = hosts.through_tensorrt_adapter(
            nodes.NodeCall(call.op.name, call.attributes, inputs)
        )
        assert len(outputs) == call.output_count
        return outputs[0] if len(outputs) == 1 else outputs


def test_every_plugin_has_a_converter_that_the_examples_reach():
    operators = torch_trt.deployed_operators()
    deployed = {op.name for op in native.op_table().values() if op.deployed}
    assert {op.name for op in operators.values()} == deployed
    reached = {node.target for name in graph_calls.NAMES for node in graph_calls.our_nodes(name)}
    assert reached == set(operators)


@pytest.mark.parametrize("name", graph_calls.NAMES)
def test_layers_compute_what_pytorch_does(name):
    for function, inputs, graph in graph_calls.examples(name):
        assert_matches(WithPlugins(graph).run(*inputs), function(*inputs))
    assert all(map(torch_trt.has_plugin_types, graph_calls.our_nodes(name)))


@pytest.mark.parametrize("name", graph_calls.NAMES)
def test_layers_have_the_attributes_of_the_native_calls(name):
    def with_defaults(op, attributes):
        given = {
            key: list(x) if isinstance(x, list | tuple) else x for key, x in attributes.items()
        }
        specs = native.op_table()[op].attributes
        defaults = {spec.name: [] if spec.default == () else spec.default for spec in specs}
        return op, defaults | given

    function, inputs, graph = graph_calls.examples(name)[0]
    with nodes.recording() as calls:
        function(*inputs)
    layers = [graph_calls.call_of(node) for node in graph_calls.nodes_in(graph)]
    assert [with_defaults(layer.op.name, layer.attributes) for layer in layers] == [
        with_defaults(call.op, call.attributes) for call in calls
    ]


def test_exported_program_with_dynamic_shapes():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up = trt_plugins.nn.ConvTranspose(4, 4, 4, 2, 1)

        def forward(self, x):
            pooled, indices = ops.max_pool(self.up(x), 2, return_indices=True)
            return ops.max_unpool(pooled, indices, 2, output_size=[2 * x.shape[2], 2 * x.shape[3]])

    model, free = Net().requires_grad_(False), torch.export.Dim.DYNAMIC
    program = torch.export.export(
        model, (torch.randn(2, 4, 5, 6),), dynamic_shapes=({0: free, 2: free, 3: free},)
    )
    graph = program.run_decompositions().module()
    layers = [graph_calls.call_of(node) for node in graph_calls.nodes_in(graph)]
    assert [(layer.op.name, len(layer.inputs), layer.output_count) for layer in layers] == [
        ("Deconv", 3, 1),
        ("PoolND", 1, 2),
        ("UnpoolND", 3, 1),
    ]
    x = torch.randn(3, 4, 7, 9)
    assert_matches(WithPlugins(graph).run(x), model(x))


def test_arguments_by_keyword():
    operator = torch.ops.trt_plugins.top_scores.default
    call = torch_trt.plugin_call(operator, ["x"], {"count": 3})
    assert (call.inputs, call.attributes, call.output_count) == (["x"], {"count": 3}, 2)


def test_float64_is_left_to_pytorch():
    graph = graph_calls.traced(
        lambda x: ops.corner_pool(x, "top"), [torch.ones(1, 1, 2, 2).double()]
    )
    assert [*map(torch_trt.has_plugin_types, graph_calls.nodes_in(graph))] == [False]


@pytest.mark.gpu
@pytest.mark.skipif(
    not importlib.util.find_spec("torch_tensorrt"),
    reason="needs Torch-TensorRT and TensorRT's builder",
)
class TestWithTorchTensorRT:
    def compiled(self, model, inputs, **export_options):
        import torch_tensorrt

        trt_plugins.register_torch_tensorrt()
        program = torch.export.export(model, tuple(inputs), **export_options)
        engine = torch_tensorrt.dynamo.compile(program, inputs, min_block_size=1, disable_tf32=True)
        assert "ops.trt_plugins" not in engine.print_readable(print_output=False)
        return engine

    @pytest.mark.parametrize("name", graph_calls.NAMES)
    def test_each_op(self, name):
        for function, inputs, _ in graph_calls.examples(name):
            on_gpu = [x.cuda() for x in inputs]
            engine = self.compiled(hosts.Function(function), on_gpu)
            assert_matches(as_list(engine(*on_gpu)), function(*inputs))

    def test_weights_and_a_dynamic_batch(self):
        model = trt_plugins.nn.ConvTranspose(4, 4, 4, 2, 1).cuda().eval()
        x, batch = torch.randn(3, 4, 5, 6, device="cuda"), torch.export.Dim("batch", min=1, max=4)
        engine = self.compiled(model, [x[:2]], dynamic_shapes=({0: batch},))
        assert_matches(engine(x), model(x))
