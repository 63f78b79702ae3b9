"""Boundaries, bytes and the hold-out are right for every kind of tokenizer."""

import json
import random
import string
import textwrap

import pytest
import tokenizers
from helpers import invoke, sentences, train, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from tokenizers_to_try import NAMES, tokenizer_name

from slotstack.data.formats.chunks import Chunk, _encoded
from slotstack.data.order.overlap import Overlap
from slotstack.data.order.sampling import Sample
from slotstack.data.order.validation_set import ValidationSet
from slotstack.data.settings import DataSettings
from slotstack.data.tokenizer import load_tokenizer
from slotstack.tools.runs.trained import Trained

WORDS = """
    the of and river stone market winter garden because little morning between window letter
    travel answer machine yellow careful kitchen bridge remember evening silver doctor mountain
    picture quietly harbour lantern telescope umbrella neighbour chocolate philosophy
""".split()  # noqa: SIM905
FRAGMENTS = st.sampled_from(
    ["</s>", "<|endoftext|>", "[SEP]", " ", "\n", "the", "The", "é", "槽", "🙂", "<"]
)
TEXTS = st.lists(
    FRAGMENTS | st.text(string.ascii_letters, max_size=5), min_size=1, max_size=12
).map("".join)


@pytest.fixture(scope="module", params=NAMES)
def tokenizer(request, tmp_path_factory):
    name = tokenizer_name(request.param, tmp_path_factory.mktemp("tokenizer"))
    return load_tokenizer(DataSettings("-", tokenizer=name))


def prose(draw, words):
    return " ".join(draw.choices(WORDS, k=words))


@given(texts=st.lists(TEXTS, min_size=1, max_size=5))
def test_text_never_yields_end_of_text_and_always_the_same_ids(tokenizer, texts):
    documents = tokenizer.encode(texts)
    assert not any(tokenizer.end_of_text in each for each in documents)
    assert [each.tolist() for each in documents] == [
        tokenizer.encode([t])[0].tolist() for t in texts
    ]


def test_the_name_of_end_of_text_stays_in_the_text(tokenizer):
    (ids,) = tokenizer.encode(["a </s> b"])
    assert tokenizer.decode(ids).replace(" ", "") == "a</s>b" or "unk" in tokenizer.decode(ids)
    assert len(ids) > len(tokenizer.encode(["a b"])[0])


@given(texts=st.lists(TEXTS.map("a{}".format), min_size=1, max_size=5), data=st.data())
def test_bytes_are_those_of_the_text(tokenizer, texts, data):
    order = [(0, place) for place in range(len(texts))]
    sample = Sample(
        [Chunk(None, 0, 0, lambda: _encoded(texts.copy, tokenizer)).read()], order, 0, True
    )
    documents = ValidationSet.decode(ValidationSet.of(sample, 10**6, tokenizer).encode())
    whole = data.draw(st.integers(1, len(texts)))
    targets = int(documents.lengths[:whole].sum()) + whole - 1
    assert documents.byte_count(targets, tokenizer) == len("".join(texts[:whole]).encode())
    counts = [documents.byte_count(each, tokenizer) for each in range(targets + 1)]
    assert counts[0] == 0 and counts == sorted(counts)


@pytest.mark.parametrize(
    "name", ["bytes", "byte fallback", pytest.param("gpt2", marks=pytest.mark.slow)]
)
def test_a_cut_within_a_character_spoils_no_other(name, tmp_path):
    tokenizer = load_tokenizer(DataSettings("-", tokenizer=tokenizer_name(name, tmp_path)))
    (ids,) = tokenizer.encode(["槽🙂槽"])
    assert tokenizer.decode(ids[:-1]) == "槽🙂\ufffd"
    assert tokenizer.byte_count(ids[:-1]) == 9


COPIES = {
    "whole": lambda text, draw: text,
    "headed": lambda text, draw: f"Posted by {prose(draw, 9)}\n\n{text}\n\nShare this",
    "wrapped": lambda text, draw: "\r\n".join(textwrap.wrap(text, draw.randint(60, 100))),
    "indented": lambda text, draw: textwrap.indent(textwrap.fill(text, 72), "    "),
    "cut": lambda text, draw: text[draw.randint(0, len(text) // 2) :] + prose(draw, 400),
    "within": lambda text, draw: f"{prose(draw, 400)} {text} {prose(draw, 400)}",
}


@given(seed=st.integers(0, 10**6), how=st.sampled_from([*COPIES]))
def test_no_long_stretch_of_validation_text_is_left(tokenizer, seed, how):
    draw = random.Random(seed)
    held = [prose(draw, draw.randint(100, 400)) for _ in range(3)]
    documents = tokenizer.encode([prose(draw, 200), COPIES[how](held[1], draw), prose(draw, 200)])
    remains = Overlap(tokenizer.encode(held), tokenizer)(documents)
    assert remains.keys() == {1}
    left, words = (
        [tokenizer.decode(each).replace("\n", " ").split() for each in remains[1]],
        held[1].split(),
    )
    stretches = {" ".join(words[at : at + 16]) for at in range(len(words) - 15)}
    assert not any(stretch in " ".join(piece) for piece in left for stretch in stretches)
    if how == "within":
        assert len(left) == 2 and sum(map(len, left)) > 750


@given(seed=st.integers(0, 10**6))
def test_a_line_of_boilerplate_costs_nothing_and_a_short_document_is_still_found(tokenizer, seed):
    draw = random.Random(seed)
    line, short, tiny = prose(draw, 18), prose(draw, 22), prose(draw, 3)
    overlap = Overlap(tokenizer.encode([f"{prose(draw, 200)} {line}", short, tiny]), tokenizer)
    texts = [
        f"{prose(draw, 200)} {line}",
        f"{prose(draw, 200)} {short} {prose(draw, 200)}",
        f"{tiny}\n",
        line,
    ]
    assert {n: len(left) for n, left in overlap(tokenizer.encode(texts)).items()} == {
        1: 2,
        2: 0,
        3: 0,
    }


@pytest.fixture(params=["bytes", "chars", "byte fallback", "unigram", "word piece", "another end"])
def export(request, corpus, tmp_path):
    is_other = request.param == "another end"
    settings = [
        f"data.tokenizer={tokenizer_name('unigram' if is_other else request.param, tmp_path)}"
    ]
    settings += ["data.end_of_text=<pad>"] * is_other + ["data.probe_rate=0"] * (
        request.param == "chars"
    )
    train(tmp_path / "run", corpus, *settings, "model.kind=transformer", "run.stop_at_step=1")
    invoke("export", tmp_path / "run", tmp_path / "export")
    return tmp_path / "export", Trained.open(str(tmp_path / "run")).tokenizer


def test_an_exports_tokenizer_gives_what_training_saw(export, tmp_path):
    folder, ours = export
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    text = "the slot\t`é` 12."
    assert theirs.encode(text).ids == [ours.end_of_text, *ours.encode([text])[0]]
    assert {name: theirs.token_to_id(f"<|{name}|>") for name in ours.probe_ids} == ours.probe_ids
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert theirs.token_to_id(settings["eos_token"]) == ours.end_of_text

    source = write_jsonl(tmp_path / "other.jsonl", texts := sentences(20, seed=5))
    results = [
        invoke("eval", each, "--source", source, "--json") for each in (folder, tmp_path / "run")
    ]
    assert results[0] == results[1] and json.loads(results[0])["bytes"] == len(
        "".join(texts).encode()
    )
    assert Trained.open(str(folder)).tokenizer.fingerprint == ours.fingerprint
    assert invoke("generate", folder, "--prompt", "THE  Slot", "--tokens", 3).startswith(
        "THE  Slot"
    )


def test_transformers_opens_an_exports_tokenizer(export):
    folder, ours = export
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    assert theirs("the slot")["input_ids"] == [ours.end_of_text, *ours.encode(["the slot"])[0]]
    assert theirs.eos_token_id == ours.end_of_text and len(theirs) <= ours.vocab_size
