"""`accelerate` changes nothing but speed."""

import concurrent.futures
import copy
import gc
import multiprocessing
import pickle
import threading

import pytest
import torch
import torchvision
from support import blocks, hosts
from support.capture import forget_earlier_models, ops_run_by
from support.compare import assert_matches
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import trt_plugins

pytestmark = pytest.mark.filterwarnings("error:trt_plugins")


def results_and_gradients(model, x, *others):
    x = x.detach().requires_grad_()
    outputs = torch.utils._pytree.tree_leaves(model(x, *others))
    loss = sum(y.square().sum() for y in outputs)
    return [*outputs, *torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True)]


def test_runs_our_kernels_with_gradients(device):
    model = blocks.Zoo().to(device)
    inputs = [x.to(device) for x in blocks.zoo_inputs()]
    nn.init.normal_(model.first.enc.weight, std=0.3)
    expected = results_and_gradients(model, *inputs)
    assert trt_plugins.accelerate(model) is model
    for twin in (model, copy.deepcopy(model)):
        assert_matches(results_and_gradients(twin, *inputs), expected)
        assert ops_run_by(twin, *inputs) == blocks.ZOO_NODES


def test_other_models_are_untouched_and_it_can_be_undone():
    forget_earlier_models()
    before = dict(vars(blocks)), dict(vars(blocks.CorrBlock))
    model, other, inputs = blocks.Zoo(), blocks.Zoo(), blocks.zoo_inputs()
    states = [set(vars(module)) for module in model.modules()]
    trt_plugins.accelerate(trt_plugins.accelerate(model))
    assert ops_run_by(model, *inputs) == blocks.ZOO_NODES
    assert ops_run_by(other, *inputs) == {}
    assert type(model.second) is blocks.CARAFE
    del model.forward
    gc.collect()
    assert ops_run_by(model, *inputs) == {}
    assert [set(vars(module)) for module in model.modules()] == states
    assert (dict(vars(blocks)), dict(vars(blocks.CorrBlock))) == before


def test_modules_with_nothing_to_swap_are_not_touched_or_watched():
    class Probe(nn.Module):
        def forward(self, x):
            return x, torch._C._len_torch_function_stack()

    model = trt_plugins.accelerate(nn.Sequential(blocks.CARAFE(3), nn.MaxPool2d(2), Probe()))
    assert ["forward" in vars(module) for module in model] == [True, False, False]
    assert model(torch.randn(1, 3, 4, 4))[1] == 0


def test_instances_own_forward_is_kept():
    model, x = nn.Sequential(blocks.CARAFE(3)), torch.randn(1, 3, 4, 5)
    inner = model.forward
    own = model.forward = lambda x: inner(x / 255)
    expected = model(x)
    assert_matches(trt_plugins.accelerate(model)(x), expected)
    assert ops_run_by(model, x) == {"Carafe": 1}
    del model.forward
    assert model.forward is own


def test_pickles():
    model, x = trt_plugins.accelerate(nn.Sequential(blocks.CARAFE(3))), torch.randn(1, 3, 6, 6)
    expected = model(x)
    restored = pickle.loads(pickle.dumps(model))
    assert_matches(restored(x), expected, exact=True)
    assert ops_run_by(restored, x) == {"Carafe": 1}


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.layers = nn.Sequential(
            blocks.CARAFE(3), nn.ConvTranspose2d(5, 5, 4, 2, 1, groups=5), nn.ReLU(inplace=True)
        )

    def forward(self, x):
        lookup = blocks.CorrBlock(x, x.sin(), 1, 1)

        def by_name(x):
            pooled = functional.max_pool2d(x, 2, return_indices=True)[0]
            return blocks.build_gwc_volume(pooled, pooled.sin(), 2, 1), lookup(2 + x[:, :2])

        parts = [self.layers] if self.reentrant else [self.layers, by_name]
        return [checkpoint(part, x, use_reentrant=self.reentrant) for part in parts]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def step(model):
        leaf = x.clone().requires_grad_()
        model.zero_grad()
        sum(y.square().sum() for y in torch.utils._pytree.tree_leaves(model(leaf))).backward()
        return [leaf.grad, *(parameter.grad for parameter in model.parameters())]

    model, x = Checkpointed(reentrant), torch.randn(1, 3, 6, 6)
    expected = step(model)
    assert_matches(step(trt_plugins.accelerate(model)), expected)
    assert {"Carafe", "Deconv"} <= set(ops_run_by(model, x.clone().requires_grad_()))


def test_checkpointed_layers_compile_without_a_break():
    model, x = Checkpointed(reentrant=True), torch.randn(1, 3, 6, 6, requires_grad=True)
    function = hosts.Function(lambda x: checkpoint(function.layers, x, use_reentrant=False))
    function.layers = model.layers
    expected = results_and_gradients(function, x)
    torch.compiler.reset()
    compiled = torch.compile(trt_plugins.accelerate(function), backend="aot_eager", fullgraph=True)
    assert_matches(results_and_gradients(compiled, x), expected)
    assert ops_run_by(compiled, x) == {"Carafe": 1, "Deconv": 1}


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_pytorchs_own_layers(axes):
    layers = nn.ModuleList(
        [
            getattr(nn, f"MaxPool{axes}d")(3, 2, 1, return_indices=True, ceil_mode=True),
            getattr(nn, f"MaxUnpool{axes}d")(3, 2, 1),
            getattr(nn, f"ConvTranspose{axes}d")(2, 2, 3, 2, 1, groups=2),
        ]
    )

    def network(x):
        spread = layers[1](*layers[0](x), output_size=x.shape[-axes:])
        return layers[2](spread, output_size=[14] * axes)

    inputs = torch.randn(3, 2, *[7] * axes), torch.randn(2, *[7] * axes)
    expected, model = list(map(network, inputs)), trt_plugins.accelerate(hosts.Function(network))
    assert_matches(list(map(model, inputs)), expected)
    assert ops_run_by(model, inputs[0]) == {"PoolND": 1, "UnpoolND": 1, "Deconv": 1}


def test_replica_runs_its_own_layers():
    model, x = trt_plugins.accelerate(blocks.CARAFE(3)), torch.randn(1, 3, 4, 4)
    replica = model._replicate_for_data_parallel()
    replica._modules["out"] = nn.Identity()
    assert replica(x).shape[1] == 3
    assert ops_run_by(replica, x) == {"Carafe": 1}
    del replica
    assert ops_run_by(model, x) == {"Carafe": 1}


@pytest.mark.gpu
def test_data_parallel():
    model, x = nn.Sequential(blocks.CARAFE(3)).cuda(), torch.randn(4, 3, 5, 6, device="cuda")
    expected = results_and_gradients(model, x)
    parallel = nn.DataParallel(trt_plugins.accelerate(model), [0, 0])
    assert_matches(results_and_gradients(parallel, x), expected)
    assert ops_run_by(parallel, x) == {"Carafe": 2}


class Waiting(nn.Module):
    def forward(self, x, wait):
        volume = blocks.build_gwc_volume(x, x, 2, 1)
        wait()
        return volume


def test_threads_do_not_take_turns():
    model, meeting = trt_plugins.accelerate(Waiting()), threading.Barrier(2, timeout=60)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(model, torch.ones(2, 1, 2, 3, 4), [meeting.wait] * 2))
    assert_matches(*results, exact=True)


def test_fork_while_another_thread_is_inside():
    model, x = trt_plugins.accelerate(Waiting()), torch.ones(1, 2, 3, 4)
    meeting = threading.Barrier(2, timeout=60)
    inside = threading.Thread(target=model, args=(x, lambda: (meeting.wait(), meeting.wait())))
    inside.start()
    meeting.wait()
    child = multiprocessing.get_context("fork").Process(target=model, args=(x, int), daemon=True)
    child.start()
    child.join(60)
    meeting.wait()
    assert child.exitcode == 0


@pytest.mark.parametrize("order", ["accelerate first", "compile first"])
def test_compiles_to_one_graph_with_our_ops(order, device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model, inputs = blocks.Zoo().to(device), [x.to(device) for x in blocks.zoo_inputs()]
    nn.init.normal_(model.first.enc.weight, std=0.3)
    plain = copy.deepcopy(model)
    torch.compiler.reset()
    if order == "accelerate first":
        compiled = torch.compile(trt_plugins.accelerate(model), backend=backend, fullgraph=True)
    else:
        compiled = trt_plugins.accelerate(torch.compile(model, backend=backend, fullgraph=True))
    for _ in range(2):
        assert_matches(
            results_and_gradients(compiled, *inputs), results_and_gradients(plain, *inputs)
        )
    assert len(graphs) == 1
    assert ops_run_by(compiled, *inputs) == blocks.ZOO_NODES


def test_compiled_at_dynamic_sizes_and_in_both_modes():
    block = blocks.carafe_with(lambda block, masks: block.drop(masks), drop=nn.Dropout(0.5)).eval()
    plain = copy.deepcopy(block)
    torch.compiler.reset()
    compiled = torch.compile(
        trt_plugins.accelerate(block), backend="aot_eager", dynamic=True, fullgraph=True
    )
    for x in (torch.randn(2, 3, 5, 7), torch.randn(4, 3, 9, 6)):
        assert_matches(compiled(x), plain(x))
    assert ops_run_by(compiled, x) == {"Carafe": 1}
    with pytest.warns(UserWarning, match="bernoulli"):
        assert not torch.equal(compiled.train()(x), compiled(x))


@pytest.mark.parametrize("dynamo", [False, True])
def test_bare_exporter_and_ours_take_an_accelerated_model(dynamo, tmp_path):
    model = nn.Sequential(blocks.CARAFE(3), nn.ConvTranspose2d(5, 5, 2, 2, groups=5)).eval()
    x, path = torch.randn(1, 3, 4, 5), tmp_path / "model.onnx"
    expected = model(x)
    torch.onnx.export(trt_plugins.accelerate(model), (x,), path, dynamo=dynamo, verbose=False)
    assert hosts.plugin_nodes(path) == ["Carafe", "Deconv"]
    assert_matches(hosts.run_session(hosts.session(path), [x]), expected)
    report = trt_plugins.export(model, x, path, dynamo=dynamo, deconv="never")
    assert report.plugin_nodes == {"Carafe": 1}
    assert ops_run_by(model, x) == {"Carafe": 1, "Deconv": 1}


def test_cummax_gives_real_indices():
    def scans(x):
        values, indices = x.cummax(3)
        only_values, _ = torch.cummax(input=x, dim=2)
        return values, indices, only_values, x.cummax(2)

    x, model = torch.randn(1, 2, 4, 5), trt_plugins.accelerate(hosts.Function(scans))
    actual, expected = map(torch.utils._pytree.tree_leaves, (model(x), scans(x)))
    assert {type(y) for y in actual} == {torch.Tensor}
    assert_matches(actual, expected, exact=True)
    assert ops_run_by(model, x) == {"CornerPool": 1}


def test_autocast_gives_the_originals_types(device):
    model, inputs = blocks.Zoo().to(device), [x.to(device) for x in blocks.zoo_inputs()]
    with torch.autocast(device, torch.bfloat16):
        expected = model(*inputs)
        actual = trt_plugins.accelerate(model)(*inputs)
    assert {key: y.dtype for key, y in actual.items()} == {
        key: y.dtype for key, y in expected.items()
    }


def test_transforms_and_second_derivatives_give_the_originals():
    model = nn.Sequential(blocks.CARAFE(3), nn.ConvTranspose2d(5, 5, 2, 2, groups=5))
    x = torch.randn(1, 3, 4, 5)

    def derivatives():
        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(model(leaf).square().sum(), leaf, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), leaf)
        return [*second, *torch.func.jvp(model, (x,), (x.cos(),)), torch.vmap(model)(x[None])]

    expected = derivatives()
    trt_plugins.accelerate(model)
    assert_matches(derivatives(), expected)


@pytest.mark.parametrize("use", ["reads", "sets", "writes to the input"])
def test_lookup_whose_state_the_model_touches(use):
    def match(a, b):
        b = b.clone()
        lookup = blocks.CorrBlock(a, b, 1, 1)
        if use == "reads":
            lookup.volume.levels[0] = 2 * lookup.volume.levels[0]
        elif use == "sets":
            lookup.volume = torch.neg
        else:
            b.zero_()
        return lookup(2 + a[:, :2])

    inputs, model = torch.randn(2, 1, 4, 5, 6), trt_plugins.accelerate(hosts.Function(match))
    if use != "writes to the input":
        with pytest.warns(UserWarning, match=f"the model {use} its attribute 'volume'"):
            model(*inputs)
    assert_matches(model(*inputs), match(*inputs))


def test_lookup_that_remembers_its_earlier_calls():
    class CorrBlock(nn.Module):
        num_levels, radius = 1, 1

        def build_pyramid(self, a, b):
            self.builds += 1
            self.lookup = blocks.CorrBlock(a, b, 1, 1)

        def index_pyramid(self, coords):
            return self.lookup(coords)

    block, x = CorrBlock(), torch.randn(1, 2, 4, 4)
    block.builds = 0
    model = hosts.Function(lambda x: (block.build_pyramid(x, x), block.index_pyramid(x))[1])
    expected = model(x)
    with pytest.warns(UserWarning, match="holds state"):
        assert_matches([trt_plugins.accelerate(model)(x), model(x)], [expected] * 2)
    assert block.builds == 3


def test_torchvision_raft():
    model = torchvision.models.optical_flow.raft_small().eval().requires_grad_(False)
    images = torch.rand(2, 1, 3, 128, 136)
    expected = model(*images, num_flow_updates=2)
    pyramid = model.corr_block.corr_pyramid
    model(*images.flip(0), num_flow_updates=1)
    assert_matches(trt_plugins.accelerate(model)(*images, num_flow_updates=2), expected)
    assert ops_run_by(model, *images, num_flow_updates=2) == {"VolumeLookup": 2}
    with pytest.warns(UserWarning, match="reads its attribute"):
        assert_matches(model.corr_block.corr_pyramid, pyramid)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_matches(compiled(*images, num_flow_updates=2), expected)
    assert ops_run_by(compiled, *images, num_flow_updates=2) == {"VolumeLookup": 2}
