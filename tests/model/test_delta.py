from itertools import groupby

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from steps import fast_step, plain_step, relative_errors
from torch._dynamo.utils import counters

from slotstack.model import DeltaConfig, DeltaLM, TransformerConfig, ZeroPointConfig, build
from slotstack.model.catalog import build_on_meta
from slotstack.model.fast import loss
from slotstack.model.fast.delta import FastDelta
from slotstack.model.fast.jit import eager
from slotstack.trainer.step import FastStepLoss, Split, StepLoss

VOCAB = 64


def small_model(dtype=torch.float64, device="cpu", **shape):
    torch.manual_seed(0)
    model = DeltaLM(DeltaConfig(**{"width": 32, "layers": 3, "head_dim": 8} | shape), VOCAB)
    with torch.no_grad():  # gains of 1 and a bias of 0 would hide a mistake in folding them
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.uniform_(0.5, 1.5)
    return model.to(device, dtype)


def tokens(rows=3, length=12, seed=0):
    return torch.randint(VOCAB, (2, rows, length), generator=torch.Generator().manual_seed(seed))


def as_in_the_manual(model, idx):
    """Follow docs/models.md with none of the package's layers, which the fast path shares."""

    def rms(z):
        return F.rms_norm(z, z.shape[-1:], eps=1e-6)

    def rope(z):  # each pair of a head's halves is one complex number
        half = z.shape[-1] // 2
        angles = torch.arange(z.shape[-2])[:, None] / 1e4 ** (torch.arange(half).double() / half)
        turned = torch.complex(z[..., :half], z[..., half:]) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag], dim=-1)

    slots = [h := model.config.width**0.5 * model.embedding[idx]]
    for p in model.layers:
        q, k, v = (model.by_head(h @ matrix.T).transpose(1, 2) for matrix in (p.q, p.k, p.v))
        before, after = (
            (rms, torch.clone) if model.config.head_norm == "value" else (torch.clone, rms)
        )
        heads = F.scaled_dot_product_attention(
            rope(rms(q)), rope(rms(k)), before(v), is_causal=True
        )
        slots.append(after(heads).transpose(1, 2).flatten(2))
        gate = (torch.cat(slots[:-1], dim=-1) * p.gate_gain) @ p.gate.T
        ffn = (gate * ((slots[-1] * p.up_gain) @ p.up.T)) @ p.down.T
        h = slots[0] + ffn
    return (rms(ffn) * model.final_gain) @ model.embedding.T + model.head_bias


def test_the_default_model_is_the_cards():
    model = DeltaLM()
    assert sum(parameter.numel() for parameter in model.parameters()) == 236_555_904
    assert model.flops_per_token(1024) == pytest.approx(1.50e9, rel=0.005)


def test_parameters_have_the_exported_names_and_shapes():
    shapes = {n: tuple(p.shape) for n, p in build_on_meta(DeltaConfig(), 50_304).named_parameters()}
    assert {name: shape for name, shape in shapes.items() if name.startswith("layers.2.")} == {
        **{f"layers.2.{name}": (1280, 1280) for name in ("q", "k", "v", "up", "down")},
        "layers.2.gate": (1280, 3840),
        "layers.2.gate_gain": (3840,),
        "layers.2.up_gain": (1280,),
    }
    assert [n for n in shapes if "." not in n] == ["embedding", "head_bias", "final_gain"]


@given(
    layers=st.integers(1, 4),
    head_dim=st.sampled_from([2, 8, 32]),
    head_norm=st.sampled_from(["value", "output"]),
    rows=st.integers(1, 5),
    length=st.integers(1, 20),
    micro_batch=st.integers(1, 3),
)
def test_the_fast_path_is_the_plain_one(layers, head_dim, head_norm, rows, length, micro_batch):
    model = small_model(layers=layers, head_dim=head_dim, head_norm=head_norm)
    inputs, targets = tokens(rows, length)
    exactly = {"rtol": 0, "atol": 1e-9}
    torch.testing.assert_close(model(inputs), as_in_the_manual(model, inputs), **exactly)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss, "chunk_tokens", lambda _: 7)
        fast = fast_step(model, inputs, targets, torch.float64, micro_batch=micro_batch)
    torch.testing.assert_close(fast, plain_step(model, inputs, targets), **exactly)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bf16_is_as_near_the_truth_as_plain_autocast(is_compiled, device):
    torch.compiler.reset()
    inputs, targets = tokens(4, 32).to(device)
    true_loss, truth = plain_step(small_model(device=device), inputs, targets)
    model = small_model(torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        autocast_errors = relative_errors(plain_step(model, inputs, targets)[1], truth)
    value, gradients = fast_step(model, inputs, targets, torch.bfloat16, is_compiled)
    assert value.item() == pytest.approx(true_loss.item(), abs=0.01)
    errors = relative_errors(gradients, truth)
    assert errors.max() < 0.1
    assert errors.mean() < 1.5 * autocast_errors.mean()
    weights = (path := FastDelta(model, torch.bfloat16, eager)).weights()
    logits = path.features(weights, inputs) @ weights["head"].T + weights["head_bias"]
    assert relative_errors([logits], [model(inputs)]) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_compiled_step_is_right_and_compiles_once(device):
    torch.compiler.reset()
    model = small_model(torch.float32, device)
    inputs, targets = tokens(4).to(device)
    fast = fast_step(model, inputs, targets, torch.float32, is_compiled=True)
    torch.testing.assert_close(fast, plain_step(model, inputs, targets), check_dtype=False)
    with torch.compiler.set_stance("fail_on_recompile"):  # a short last pass
        fast_step(model, inputs[:3], targets[:3], torch.float32, is_compiled=True)
    graphs = counters["stats"]["unique_graphs"]
    deeper = small_model(torch.float32, device, layers=12)
    fast_step(deeper, inputs, targets, torch.float32, is_compiled=True)
    assert counters["stats"]["unique_graphs"] - graphs <= 4  # those that take all layers at once


@pytest.mark.parametrize("config", [DeltaConfig, TransformerConfig, ZeroPointConfig])
def test_each_layers_gradients_are_handed_over_before_the_next_is_computed(config):
    model, events = build(config(width=16, layers=3, head_dim=8), VOCAB), []
    step = FastStepLoss(model, Split(0, 1, 2), torch.float32)
    attend = step.path.attend

    def watched(weights, k, *rest):
        slot = attend(weights, k, *rest)
        slot.register_hook(lambda _: events.append(k))
        return slot

    step.path.attend = watched
    for k, layer in enumerate(model.layers, start=1):
        for parameter in layer.parameters():
            parameter.register_post_accumulate_grad_hook(lambda _, k=k: events.append(-k))
    step(*tokens(4)).backward()
    assert [event for event, _ in groupby(events)] == [3, 2, 1, 3, -3, 2, -2, 1, -1]


@given(position=st.integers(0, 11))
def test_no_position_sees_a_later_one(position):
    model, (inputs, _) = small_model(), tokens()
    changed = inputs.clone()
    changed[:, position] = (changed[:, position] + 1) % VOCAB
    before, after = model(inputs), model(changed)
    assert torch.equal(before[:, :position], after[:, :position])
    assert (before != after).any(dim=-1)[:, position:].all()


@pytest.mark.parametrize("kind", [StepLoss, FastStepLoss])
@given(rows=st.integers(1, 9), ranks=st.integers(1, 4), most=st.integers(1, 4))
def test_any_split_over_ranks_gives_the_batchs_loss_and_gradient(kind, rows, ranks, most):
    model, (inputs, targets) = small_model(), tokens(rows)
    splits = [Split.even(rank, ranks, rows, most) for rank in range(ranks)]
    total = sum(kind(model, split, torch.float64)(inputs, targets) for split in splits)
    assert splits[0].micro_batch <= most
    gradients = torch.autograd.grad(total, list(model.parameters()))
    torch.testing.assert_close((total, gradients), plain_step(model, inputs, targets))


@pytest.mark.parametrize("kind", [StepLoss, FastStepLoss])
def test_scores_are_each_positions_loss_and_margin(kind, monkeypatch):
    monkeypatch.setattr("slotstack.model.scoring.chunk_tokens", lambda _: 7)
    model, (inputs, targets) = small_model(), tokens()
    logits = model(inputs)
    targets[0] = logits[0].argmax(-1)
    losses, margins = kind(model, Split(0, 1, 3), torch.float64).scorer()(inputs, targets)
    torch.testing.assert_close(losses, F.cross_entropy(logits.mT, targets, reduction="none"))
    assert torch.equal(margins > 0, logits.argmax(-1) == targets)
    torch.testing.assert_close(margins[0], -logits[0].topk(2).values.diff()[:, 0])


def test_run_keeps_the_slots():
    model, (inputs, _) = small_model(), tokens()
    logits, slots = model.run(inputs, keep_slots=True)
    assert torch.equal(logits, model(inputs))
    assert [slot.shape for slot in slots] == [(3, 12, 32)] * 4
    torch.testing.assert_close(slots[0], 32**0.5 * model.embedding[inputs])


def test_intervening_replaces_one_head():
    model, (inputs, _) = small_model(), tokens()
    logits, slots = model.run(inputs, keep_slots=True)
    assert torch.equal(model.intervene(inputs, [(2, 1, slots[2][..., 8:16])]), logits)
    zeroed = model.intervene(inputs, [(2, 1, None)])
    with torch.no_grad():
        model.layers[1].v[8:16] = 0
    torch.testing.assert_close(zeroed, model(inputs))
    assert not torch.allclose(zeroed, logits)


@pytest.mark.parametrize(("layer", "head"), [(0, 0), (4, 0), (1, 4), (1, -1)])
def test_an_edit_that_could_not_fire_is_refused(layer, head):
    with pytest.raises(ValueError, match="layers are 1 to 3 and heads 0 to 3"):
        small_model().intervene(tokens()[0], [(layer, head, None)])
