import json
import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import checkpoint, command, invoke, train
from hypothesis import given
from hypothesis import strategies as st

from slotstack.data.tokenizer import ByteTokenizer
from slotstack.model import DeltaConfig, DeltaLM, TransformerConfig, ZeroPointConfig, build
from slotstack.model.hooks import ablated
from slotstack.model.trace import Trace
from slotstack.tools import analysis
from slotstack.tools.analysis import Subject, additivity, estimates, pairs
from slotstack.tools.analysis.treebank import Word, read_treebank
from slotstack.tools.runs.trained import Trained
from slotstack.trainer.errors import JobError

CONFIGS = [DeltaConfig(32, 3, 8), TransformerConfig(32, 3, 8), ZeroPointConfig(32, 3, 8)]
IDX = torch.randint(64, (3, 12), generator=torch.Generator().manual_seed(0))
READ = IDX % 3 == 0
LETTERS = range(ord("a"), ord("z") + 1)
any_head = st.tuples(st.integers(1, 3), st.integers(0, 3))


def drawn(config):
    torch.manual_seed(0)
    return build(config, 64).requires_grad_(False)


def subject_of(model, context=16, tokens=4097):
    text = np.random.default_rng(0).choice(LETTERS, tokens)
    return Subject(Trained(model, ByteTokenizer(), context, 0), text)


def test_the_last_ffn_from_kept_slots_is_the_whole_pass_exactly():
    model = drawn(CONFIGS[0])
    logits, slots = model.run(IDX, keep_slots=True)
    assert torch.equal(model.from_slots(slots), logits)
    with pytest.raises(ValueError, match="4 slots of one shape"):
        model.from_slots(slots[1:])


@given(st.sampled_from(CONFIGS), any_head)
def test_zeroing_a_head_leaves_its_neighbours_and_earlier_slots_alone(config, head):
    model, (layer, number) = drawn(config), head
    _, before = model.run(IDX, keep_slots=True)
    _, after = model.run(IDX, keep_slots=True, edits=[(*head, None)])
    assert all(map(torch.equal, before[:layer], after))
    is_same = model.by_head(before[layer] == after[layer]).all(-1).all(1).all(0)
    assert is_same.tolist() == [each != number for each in range(4)]
    assert not any(map(torch.equal, before[layer:], after[layer:]))


@given(st.sampled_from(CONFIGS), st.lists(any_head, min_size=1, max_size=3))
def test_a_trace_reruns_as_the_whole_model_does(config, heads):
    model = drawn(config)
    trace = Trace(model, IDX, READ)
    clean, edits = trace.edited(), [(*head, None) for head in heads]
    logits = model.unembed(trace.edited(edits))
    torch.testing.assert_close(logits, model.intervene(IDX, edits)[READ])
    assert torch.equal(trace.edited([(*head, trace.head(*head)) for head in heads]), clean)
    assert torch.equal(trace.edited(), clean)


@given(any_head)
def test_the_direct_effect_and_a_zeroed_block_are_the_plain_ones(head):
    model, (layer, number) = drawn(CONFIGS[0]), head
    trace = Trace(model, IDX, READ)
    _, slots = model.run(IDX, keep_slots=True)
    model.by_head(slots[layer])[:, :, number] = 0
    direct = trace.edited([(*head, None)], direct=True)
    torch.testing.assert_close(model.unembed(direct), model.from_slots(slots)[READ])
    torch.testing.assert_close(trace.rerun(layer), trace.edited())

    with ablated(model, f"layers.{layer - 1}.gate", slice(0, 32)):
        cut = trace.rerun(layer)
    model.layers[layer - 1].gate[:, :32] = 0
    torch.testing.assert_close(model.unembed(cut), model(IDX)[READ])


@pytest.mark.parametrize("shape", [(7,), (2, 12, 8), (3, 12, 32)])
def test_a_value_of_the_wrong_shape_is_refused(shape):
    with pytest.raises(ValueError, match=r"broadcast to .* \(3, 12, 8\)"):
        drawn(CONFIGS[0]).intervene(IDX, [(1, 0, torch.zeros(shape))])


@pytest.fixture(scope="module")
def planted():
    """L1h2 copies the previous token, gate 3 reads it, and L3h0 holds `up` open.

    L2h0 is a decoy that copies it too and is not read. The other heads are random.
    """
    torch.manual_seed(0)
    model = DeltaLM(DeltaConfig(width=384, layers=3, head_dim=128), 320).requires_grad_(False)
    code, last = torch.arange(1, 27), model.layers[2]
    model.embedding[:, 0], model.embedding[:, 1:27] = 1, 0  # dimension 0 is a constant
    model.embedding[LETTERS, 27:], model.embedding[LETTERS, code] = 0, 1
    model.project()
    model.layers[0].down.mul_(0.01), model.layers[1].down.mul_(0.01)
    angles = 10_000 ** -(torch.arange(6) / 64)
    for layer, start in ((model.layers[0], 256), (model.layers[1], 0)):
        q, k, v = (matrix[start : start + 128].zero_() for matrix in (layer.q, layer.k, layer.v))
        q[:6, 0], k[:6, 0], k[64:70, 0] = 1, angles.cos(), angles.sin()  # a key one step ahead
        v[code, code] = 1
    for matrix in (last.v[:128], last.gate, last.up, last.down):
        matrix.zero_()
    last.v[0, 0], last.up[:, 0], last.gate[code, 384 + 256 + code], last.down[code, code] = (
        1,
        1,
        1,
        1,
    )
    return subject_of(model, tokens=2561)


@pytest.mark.slow
def test_the_planted_circuit_is_found_and_nothing_else(planted):
    known = {name: getattr(analysis, name)(planted) for name in ("heads", "patch", "sources")}
    circuits = analysis.circuits(planted, known)["circuits"]
    assert list(circuits) == ["prev"]
    assert [(head["layer"], head["head"]) for head in circuits["prev"]["heads"]] == [(1, 2)]
    assert [(edge["gate"], edge["slot"]) for edge in circuits["prev"]["edges"]] == [(3, 1)]
    assert circuits["prev"]["also_needed"] == [[3, 0]]

    patched = known["patch"]["pairs"]["prev"]
    assert patched["greedy"] == [
        {"head": None, "new": 0, "old": 1, "other": 0},
        {"head": [1, 2], "new": 1, "old": 0, "other": 0},
    ]
    assert patched["direct"][0][2] == pytest.approx(patched["total"][0][2], abs=1e-3)
    assert patched["exact_zeros"] >= 2 and patched["exact_zeros"] + patched["rounded_zeros"] == 8
    assert known["patch"]["summary"]["prev: heads that rewrite an answer"]["value"] == 1
    assert (np.abs(known["heads"]["rise"]["prev"]) > 0.01).sum() == 2
    held = [known["sources"][pathway]["prev"][-1] for pathway in ("gate", "up")]
    assert held[0] > 1 and held[1] == pytest.approx(0, abs=1e-3)
    margins = analysis.margin(planted)["probes"]
    assert margins["prev"]["error_rate"] < 0.1 < 0.8 < margins["first"]["error_rate"]


def test_the_users_own_prompts(planted):
    found = analysis.patch(planted, ("the cat<|prev|>", "the cab<|prev|>"))["pairs"]["prompts"]
    assert (found["answers"], found["greedy"][-1]["head"]) == (["t", "b"], [1, 2])
    for old, new, message in [
        ("ab", "abc", "have 2 and 3 tokens"),
        ("ab", "ba", "differ in 2 tokens"),
        ("a" * 20, "a" * 19 + "b", "15 fit"),
        ("axyz<|prev|>", "bxyz<|prev|>", "both prompts with 'z'"),
    ]:
        with pytest.raises(JobError, match=message):
            analysis.patch(planted, (old, new))


@pytest.mark.parametrize("name", ["prev", "first", "dup", "b16", "b128"])
def test_pairs_differ_in_one_token_and_have_the_probes_answers(name):
    made = pairs.for_probe(subject_of(drawn(CONFIGS[0]), context=140), name)
    assert made.answers.shape == (2, 64)
    assert ((made.inputs[0] != made.inputs[1]).sum(1) == 1).all()
    for row, answer in zip(made.inputs.flatten(0, 1).tolist(), made.answers.flatten(), strict=True):
        repeats = [at for at, token in enumerate(row[:-2]) if token == row[-2]]
        where = {"prev": -2, "first": 0, "b16": -17, "b128": -129}.get(name)
        assert row[repeats[-1] + 1 if where is None else where] == answer


def test_the_sweep_is_one_plain_pass_for_each_head():
    torch.manual_seed(0)
    subject = subject_of(model := build(CONFIGS[0], 320).requires_grad_(False), tokens=5000)
    inputs, targets = subject.probed()
    losses = [
        F.cross_entropy(model.intervene(inputs, edits).mT, targets, reduction="none")[inputs == 258]
        for edits in ([], [(2, 3, None)])
    ]
    rise = analysis.heads(subject)["rise"]["prev"][1][3]
    assert rise == pytest.approx((losses[1] - losses[0]).mean().item(), abs=1e-5)


@given(st.integers(1, 5), st.integers(0, 99))
def test_the_controls_remove_the_energy_that_rank_1_does(slots, seed):
    gate = torch.randn(8, 8 * slots, generator=torch.Generator().manual_seed(seed)).double()
    rank_1 = additivity.block_rank_1(gate)
    singular = torch.linalg.svdvals(gate.view(8, slots, 8).transpose(0, 1).flatten(1))
    assert torch.linalg.matrix_rank(rank_1.view(8, slots, 8).transpose(0, 1).flatten(1)) == 1
    controls = additivity.random_subspace(gate, seed), additivity.smallest_singular_values(gate)
    for altered in (rank_1, *controls):
        assert (gate - altered).square().sum() == pytest.approx(singular[1:].square().sum())
    assert controls[1].norm() > 0


def test_the_count_of_heads_that_matter_and_its_interval():
    steady = torch.tensor([[5.0, -4.5, 0.3, 0.2]] * 30)
    assert estimates.heads_holding_most(steady) == {"value": 2, "low": 2, "high": 2}
    # A second head matters through one sample of 30, which a third of the resamples lack.
    rare = torch.tensor([[1.0, 0]] * 29 + [[1.0, 30]])
    assert estimates.heads_holding_most(rare) == {"value": 2, "low": 1, "high": 2}


def conllu(*rows):
    lines = (row.split() for row in rows)
    return "".join(
        f"{id_}\t{form}\t_\t{tag}\t_\t_\t{head}\t_\t_\t{misc[0] if misc else '_'}\n"
        for id_, form, tag, head, *misc in lines
    )


SENTENCE = conllu(
    "1 I PRON 4",
    "2-3 don't _ _",
    "2 do AUX 4",
    "3 n't PART 4",
    "4 go VERB 0",
    "4.1 went VERB _",
    "5-6 au _ _",
    "5 à ADP 7",
    "6 le DET 7",
    "7 café NOUN 4 SpaceAfter=No",
    "8 # PUNCT 7",
)


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n\n", " \n")])
def test_a_treebank_has_multiword_tokens_and_empty_nodes(tmp_path, start, end):
    content = start + f"# newdoc id = a\n{SENTENCE}\n# newdoc\n{SENTENCE}".replace("\n", end)
    (path := tmp_path / "a[1].conllu").write_bytes(content.encode())
    first, second = read_treebank(str(path))
    assert first.document != second.document
    assert first.words == [
        Word("I", "PRON", 1),
        Word(" do", "AUX", 1),
        Word("n't", "PART", 1),
        Word(" go", "VERB", 0),
        Word(" au"),
        Word(" café", "NOUN", 1),
        Word("#", "PUNCT", 2),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (conllu("1 a X 2", "2 b X 1").encode(), "sentence 1: word 1 does not lead to the root"),
        (conllu("1 a X 0", "1 b X 0").encode(), "blank line missing"),
        (conllu("1 a _ 0").encode(), "lacks its UPOS"),
        (b"just some text\n", "sentence 1"),
        (SENTENCE.encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_faulty_treebank_is_named(tmp_path, content, message):
    (tmp_path / "a.conllu").write_bytes(content)
    with pytest.raises(JobError, match=message):
        read_treebank(str(tmp_path / "a.conllu"))


@pytest.fixture(scope="module")
def treebank(tmp_path_factory):
    """A word's tag and depth follow from the letter before its last, as does nothing else."""
    draw, sentences = random.Random(0), []
    for _ in range(160):
        rows = ["1 go VERB 0"]
        for number in (2, 3, 4):
            letter = draw.choice("nv")
            tag, head = ("NOUN", 1) if letter == "n" else ("ADV", 0)
            rows.append(f"{number} {letter}{draw.choice('xy')} {tag} {head}")
        sentences.append(conllu(*rows))
    (path := tmp_path_factory.mktemp("treebank") / "a.conllu").write_text("\n".join(sentences))
    return str(path)


def test_probes_find_what_the_planted_head_carries(planted, treebank):
    found = analysis.linguistic(planted, treebank)
    assert (found["words"], found["test_words"], found["left_out"]) == (640, 160, 0)
    assert found["baselines"]["embedding only"]["pos"] < 0.75
    assert found["baselines"]["each word's usual tag"]["pos"] == 1
    assert found["baselines"]["majority"]["depth"] <= 0
    assert found["by_head"][0][2]["pos"] == 1 and found["by_head"][0][2]["depth"] > 0.95
    assert found["by_head"][2][0]["depth"] < 0.05  # the constant head
    ablation = found["ablations"]["depth"]
    assert ablation["by_slot"][0] == found["by_slot"][0]
    assert ablation["by_slot"][ablation["head"][0]] != found["by_slot"][ablation["head"][0]]


@pytest.mark.slow
def test_the_command_on_a_run_a_checkpoint_and_an_export(corpus, treebank, tmp_path):
    run, baseline, page = tmp_path / "<b>run", tmp_path / "baseline", tmp_path / "page.html"
    train(run, corpus)
    train(baseline, corpus, "model.kind=transformer")
    options = "--against", baseline, "--treebank", treebank
    result = json.loads(invoke("analyze", "all", run, *options, "--json", "--out", page))
    for name in ("sources", "additive"):
        assert "a transformer has none" in result["against"][name]["skipped"]
    assert result["against"]["heads"]["positions"] == result["heads"]["positions"]
    assert result["against"]["heads"]["summary"].keys() == result["heads"]["summary"].keys()
    energies = [figures["energy"] for figures in result["additive"].values()]
    assert energies[1:3] == pytest.approx(energies[:1] * 2, rel=1e-4)
    assert math.isfinite(result["margin"]["probes"]["prev"]["loss"])
    assert page.read_text().count("<img") == 8 and "<b>run" not in page.read_text()

    invoke("export", run, tmp_path / "export", "--step", 15)
    sample = "--source", corpus, "--tokens", 320, "--json"
    forms = [run, "--step", 15], [run / "checkpoints/step_00000015"], [tmp_path / "export"]
    found = [json.loads(invoke("analyze", "heads", *form, *sample))["heads"] for form in forms]
    assert found[0] == found[1] == found[2]
    assert "Rise in text loss when a head is zeroed" in invoke("analyze", "heads", run)

    subject = Subject.open(str(run))
    analysis.additive(subject)
    for name in ("heads", "sources", "additive"):  # each is cut short while the model is altered
        failure = [mock.DEFAULT, MemoryError]
        with (
            mock.patch.object(
                subject.model, "read_out", wraps=subject.model.read_out, side_effect=failure
            ),
            pytest.raises(MemoryError),
        ):
            getattr(analysis, name)(subject)
    stored = checkpoint(run).model()
    torch.testing.assert_close(subject.model.state_dict(), stored.state_dict(), rtol=0, atol=0)
    assert torch.equal(subject.model(IDX), stored(IDX))
    refused = command("analyze", "sources", baseline)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)


@pytest.mark.gpu
def test_a_gpu_finds_what_the_cpu_does(corpus, treebank, tmp_path, monkeypatch):
    train(tmp_path, corpus)
    commands = ("analyze", "all", tmp_path, "--treebank", treebank), ("eval", tmp_path)
    on_gpu = [json.loads(invoke(*each, "--json")) for each in commands]
    monkeypatch.setattr("slotstack.trainer.distributed.hardware.has_gpus", lambda: False)
    on_cpu = [json.loads(invoke(*each, "--json")) for each in commands]
    rises = (found[0]["heads"]["rise"]["text"] for found in (on_gpu, on_cpu))
    torch.testing.assert_close(*rises, atol=1e-3, rtol=0)
    assert on_gpu[1]["loss"] == pytest.approx(on_cpu[1]["loss"], abs=0.02)  # bf16 on a GPU


def test_a_model_trained_without_probes_is_not_asked_any(corpus, tmp_path):
    train(tmp_path / "run", corpus, "model.kind=zeropoint", "data.probe_rate=0", "train.steps=5")
    invoke("export", tmp_path / "run", tmp_path / "export")
    sample = "--source", corpus, "--tokens", 320, "--json"
    result = json.loads(invoke("analyze", "all", tmp_path / "export", *sample))
    assert list(result["heads"]["rise"]) == ["text"]
    assert "trained without them" in result["circuits"]["skipped"]
