"""A loaded model is an ordinary torch module, which torch's own tools and nnsight can open."""

import pytest
import torch
import torch.nn.functional as F
from helpers import invoke, train
from hypothesis import given
from hypothesis import strategies as st
from steps import in_parts, relative_errors

from slotstack.model import load

KINDS = {
    "slotstack": [],
    "transformer": ["model.kind=transformer"],
    "zeropoint": ["model.kind=zeropoint", "model.mixer=hybrid"],  # it has both kinds of layer
}
IDX, TARGETS = torch.randint(256, (2, 3, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=KINDS)
def export(request, tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp(request.param)
    train(folder / "run", corpus, *KINDS[request.param], "model.layers=3", "run.stop_at_step=5")
    invoke("export", folder / "run", folder / "export")
    return folder / "export"


@pytest.fixture
def model(export):
    return load(export)


def loss_of(logits):
    return F.cross_entropy(logits.mT, TARGETS)


def test_a_forward_hook_fires_once_on_every_module(model):
    fired = []
    names = [name for name, _ in model.named_modules() if name != "layers"]
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: fired.append(name))
    model(IDX)
    assert sorted(fired) == sorted(names) and {"layers.0", "layers.1", "layers.2"} < set(fired)


def test_the_cache_holds_what_its_names_say(model):
    logits, cache = model.run_with_cache(IDX)
    torch.testing.assert_close(logits, model(IDX))
    own = {
        name.removeprefix("layers.1.hook_"): cache[name] for name in cache if "layers.1." in name
    }
    gate = ["gate"] * (model.config.kind != "zeropoint")
    assert list(own) == ["q", "k", "v", "pattern", "slot", *gate, "up", "ffn"]
    assert [own[name].shape for name in "qkv"] == [(3, 40, 2, 16)] * 3
    assert own["pattern"].shape == (3, 2, 40, 40) and not own["pattern"].triu(1).any()
    scores = own["k"][1, :21, 0] @ own["q"][1, 20, 0] / 4
    torch.testing.assert_close(own["pattern"][1, 0, 20, :21], scores.softmax(0))
    heads = own["pattern"] @ own["v"].transpose(1, 2)
    torch.testing.assert_close(heads.transpose(1, 2).flatten(2), own["slot"])
    assert list(model.run_with_cache(IDX, ["layers.2.hook_ffn"])[1]) == ["layers.2.hook_ffn"]


def test_an_edit_at_any_hook_point_reaches_the_logits_and_is_then_gone(model):
    clean = model(IDX)
    for name in model.hook_names():
        with model.hooks({name: lambda values: values.flip(0)}):
            assert not torch.allclose(model(IDX), clean, atol=1e-5), name
    with pytest.raises(AttributeError, match="hook_patern"):
        model.run_with_cache(IDX, ["layers.1.hook_pattern", "layers.1.hook_patern"])
    assert not any(model.get_submodule(name).is_hooked for name in model.hook_names())


def test_the_pattern_is_computed_only_when_hooked(model, monkeypatch):
    monkeypatch.setattr("slotstack.model.layers.attention._visible", lambda *_: 1 / 0)
    model.run(IDX, keep_slots=True)
    with pytest.raises(ZeroDivisionError):
        model.run_with_cache(IDX)


def test_nnsight_reads_and_edits_a_pattern(model):
    nnsight = pytest.importorskip("nnsight")
    expected = model.run_with_cache(IDX)[1]["layers.1.hook_pattern"]
    without_head = model.intervene(IDX, [(2, 1, None)])
    wrapped = nnsight.NNsight(model)
    with wrapped.trace(IDX):
        pattern = wrapped.layers[1].hook_pattern.output.clone().save()
        wrapped.layers[1].hook_pattern.output[:, 1] = 0
        logits = wrapped.output.save()
    torch.testing.assert_close((pattern, logits), (expected, without_head))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_has_a_backward_pass(model, device):
    idx, targets = IDX.to(device), TARGETS.to(device)
    parameters = [p for name, p in model.to(device).named_parameters() if "key.bias" not in name]
    exact = torch.autograd.grad(F.cross_entropy(model(idx).mT, targets), parameters)
    with torch.autocast(device, torch.bfloat16):
        loss = F.cross_entropy(model(idx).mT, targets)
    assert 1e-4 < relative_errors(torch.autograd.grad(loss, parameters), exact).max() < 0.05


def test_it_runs_in_bf16_weights(model):
    exact = model(IDX)
    assert relative_errors([model.bfloat16()(IDX)], [exact]) < 0.02


def test_torch_func_gives_autograds_gradient(model):
    def loss(parameters):
        return loss_of(torch.func.functional_call(model, parameters, IDX))

    parameters = dict(model.named_parameters())
    gradients = torch.func.grad(loss)(parameters)
    loss_of(model(IDX)).backward()
    torch.testing.assert_close(gradients, {name: each.grad for name, each in parameters.items()})


def test_torch_export_gives_the_same_function(model):
    batch = {"idx": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(model, (IDX,), dynamic_shapes=batch).module()
    other = TARGETS.repeat(2, 1)
    torch.testing.assert_close(program(other), model(other))


def test_second_derivatives_across_layers_are_the_finite_differences(model):
    """The first layer's parameters move, and every layer's gradient is watched."""
    model, step = model.double(), 1e-5
    moved, watched = list(model.layers[0].parameters()), list(model.parameters())
    generator = torch.Generator().manual_seed(0)
    direction = [0.1 * torch.randn(each.shape, generator=generator).double() for each in moved]

    def gradient_at(distance):
        with torch.no_grad():
            torch._foreach_add_(moved, direction, alpha=distance)
        return torch.autograd.grad(loss_of(model(IDX)), watched)

    first = torch.autograd.grad(loss_of(model(IDX)), moved, create_graph=True)
    second = torch.autograd.grad(first, watched, direction)
    ahead, behind = gradient_at(step), gradient_at(-2 * step)
    differences = [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]
    assert min(each.norm() for each in differences[-4:]) > 1e-5
    torch.testing.assert_close(list(second), differences, rtol=1e-5, atol=1e-8)


@given(sizes=st.lists(st.integers(1, 40), min_size=1, max_size=4))
def test_a_cache_may_be_fed_any_number_of_tokens_at_a_time(export, sizes):
    model, idx = load(export), IDX.flatten().repeat(2)[None, : sum(sizes)]
    torch.testing.assert_close(in_parts(model, idx, sizes)[0], model(idx), rtol=0, atol=1e-4)
