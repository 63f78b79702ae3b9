"""`linguistic` measures what a linear probe can read of part of speech and dependency depth."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from ...data.seeding import Purpose, SeededGenerator
from ...model.base import Edit
from ...trainer.errors import JobError
from ..reporting.tables import Table, head_name, layer_map
from .subject import Inapplicable, Result, Subject
from .treebank import Sentence, Word, read_treebank

Scores = dict[str, float | None]

_TEST_SHARE = 4  # one document in so many
_RIDGE = 0.01  # on features of unit variance
_LABELS = {"pos": "POS", "ambiguous_pos": "POS, ambiguous words", "depth": "depth R²"}


class _Words:
    """This is a treebank as one model's input. A word is read at its last token."""

    def __init__(self, subject: Subject, sentences: Sequence[Sentence]) -> None:
        documents = sorted({sentence.document for sentence in sentences})
        if len(documents) < _TEST_SHARE:
            raise JobError(f"the treebank has {len(documents)} documents; {_TEST_SHARE} are needed")
        order = SeededGenerator(Purpose.TREEBANK_SPLIT).permutation(len(documents))
        held_out = {documents[n] for n in order[::_TEST_SHARE]}
        # Each word is encoded by itself, so that no token straddles two.
        texts = list({word.text for sentence in sentences for word in sentence.words})
        ids_of = dict(zip(texts, subject.tokenizer.encode(texts), strict=True))
        rows, ends, is_test = [], [], []
        words: list[Word] = []
        for sentence in sentences:
            ids, is_end = [subject.tokenizer.end_of_text], [False]
            for word in sentence.words:
                if len(ids) + len(own := ids_of[word.text].tolist()) > subject.context:
                    break
                ids, is_end = ids + own, is_end + [False] * len(own)
                if word.tag and own:
                    is_end[-1] = True
                    words.append(word)
                    is_test.append(sentence.document in held_out)
            rows.append(torch.tensor(ids))
            ends.append(torch.tensor(is_end))
        if len(set(is_test)) < 2:
            raise JobError("too few of the treebank's words fit the model's context")
        self._subject, device = subject, subject.device
        self._inputs, self._ends = (
            pad_sequence(x, batch_first=True).to(device) for x in (rows, ends)
        )
        self._lengths = torch.tensor([[len(row)] for row in rows])
        self.is_test = torch.tensor(is_test, device=device)
        self.forms = [word.text.strip() for word in words]
        names = {name: n for n, name in enumerate(sorted({str(word.tag) for word in words}))}
        self.tags = torch.tensor([names[str(word.tag)] for word in words], device=device)
        self.depths = torch.tensor([word.depth for word in words], device=device).double()
        tags_of = Counter(form for form, _ in set(zip(self.forms, self.tags.tolist(), strict=True)))
        self.is_ambiguous = torch.tensor([tags_of[form] > 1 for form in self.forms], device=device)

    @torch.no_grad()
    def slots(self, edits: Sequence[Edit] = ()) -> Tensor:
        """Return every slot at every word, (slots, words, width)."""
        model = self._subject.model
        shape = len(model.layers) + 1, len(self.tags), model.config.width
        found, done = torch.empty(shape, device=self.tags.device), 0
        micro_batches = list(self._subject.micro_batches(self._inputs, self._ends, self._lengths))
        for idx, ends, lengths in tqdm(micro_batches, "linguistic", disable=None, leave=False):
            with model.editing(edits), model.caching(model.slot_names()) as slots:
                model.features(idx[:, : lengths.max()])
            at_ends = torch.stack([slot[ends[:, : lengths.max()]] for slot in slots.values()])
            found[:, done : (done := done + at_ends.shape[1])] = at_ends
        return found

    def scores(self, tags: Tensor, depths: Tensor) -> Scores:
        """Score guesses for the held-out words."""
        is_right, truth = (tags == self.tags[self.is_test]).double(), self.depths[self.is_test]
        ambiguous, variance = is_right[self.is_ambiguous[self.is_test]], truth.var(correction=0)
        return {
            "pos": is_right.mean().item(),
            "ambiguous_pos": ambiguous.mean().item() if len(ambiguous) else None,
            "depth": 1 - ((depths - truth).square().mean() / variance).item() if variance else None,
        }

    def baselines(self) -> dict[str, Scores]:
        tags, depth = self.tags[~self.is_test], self.depths[~self.is_test].mean()
        seen: dict[str, Counter[int]] = defaultdict(Counter)
        words = list(zip(self.forms, self.tags.tolist(), self.is_test.tolist(), strict=True))
        for form, tag, is_test in words:
            seen[form][tag] += not is_test
        usual = int(tags.mode().values)
        by_form = [
            max(+seen[f] or [usual], key=seen[f].__getitem__) for f, _, test in words if test
        ]
        return {
            "majority": self.scores(tags.new_tensor(usual), depth),
            "each word's usual tag": self.scores(tags.new_tensor(by_form), depth) | {"depth": None},
        }


class _Probe:
    """A probe is a ridge regression from some of a slot's columns to the tag and the depth."""

    def __init__(self, words: _Words, slot: Tensor) -> None:
        self._words, is_test = words, words.is_test
        targets = torch.cat([F.one_hot(words.tags), words.depths[:, None]], dim=1)[~is_test]
        deviation, mean = torch.std_mean(slot[~is_test].double(), dim=0, correction=0)
        # The floor keeps the rounding errors of a constant column from passing for a signal.
        features = (slot - mean) / deviation.clamp(min=1e-3 * slot.std().item() + 1e-12)
        train, self._test, self._offset = features[~is_test], features[is_test], targets.mean(0)
        self._gram, self._moments = train.T @ train / len(train), train.T @ targets / len(train)
        self._gram.diagonal().add_(_RIDGE)

    def scores(self, columns: Tensor | slice = slice(None)) -> Scores:
        fit = torch.linalg.solve(self._gram[columns][:, columns], self._moments[columns])
        guesses = self._test[:, columns] @ fit + self._offset
        return self._words.scores(guesses[:, :-1].argmax(1), guesses[:, -1])


def linguistic(subject: Subject, treebank: str | None) -> Result:
    if not treebank:
        raise Inapplicable("`linguistic` needs a CoNLL-U file; name one with --treebank")
    sentences, config = read_treebank(treebank), subject.model.config
    words = _Words(subject, sentences)
    head_of = torch.arange(config.width, device=subject.device) // config.head_dim
    by_slot, alone, without = [], [], []
    for k, slot in enumerate(words.slots()):
        by_slot.append((probe := _Probe(words, slot)).scores())
        for head in range(config.heads) if k else ():
            alone.append(probe.scores(head_of == head))
            without.append(probe.scores(head_of != head))
    del slot  # a view, which would keep every slot alive

    # The head that each task misses most is zeroed in the model, so that later slots feel it too.
    ablations = {}
    for task in ("ambiguous_pos", "depth"):
        if by_slot[0][task] is not None:
            changes = [
                (scores[task] or 0) - (by_slot[k][task] or 0)
                for (k, _), scores in zip(subject.heads, without, strict=True)
            ]
            layer, head = subject.heads[changes.index(min(changes))]
            after = [_Probe(words, each).scores() for each in words.slots([(layer, head, None)])]
            ablations[task] = {"head": [layer, head], "by_slot": after}
    return {
        "words": len(words.tags),
        "test_words": int(words.is_test.sum()),
        "ambiguous_words": int(words.is_ambiguous.sum()),
        "left_out": sum(len(sentence.words) for sentence in sentences) - len(words.tags),
        "baselines": words.baselines() | {"embedding only": by_slot[0]},
        "by_slot": by_slot,
        "by_head": subject.by_layer(alone),
        "without_head": subject.by_layer(without),
        "ablations": ablations,
    }


def tables(result: Result) -> list[Table]:
    def labelled(scores: Scores) -> Scores:
        return {label: scores[task] for task, label in _LABELS.items()}

    def change(scores: Scores, k: int) -> dict[str, float]:
        before = result["by_slot"][k]
        return {_LABELS[t]: value - before[t] for t, value in scores.items() if value is not None}

    counts = "{test_words:,} held-out words of {words:,}; {left_out:,} left out".format(**result)
    slots = {f"slot {k}": labelled(scores) for k, scores in enumerate(result["by_slot"])}
    shown = [
        Table(f"Baselines ({counts})", {n: labelled(s) for n, s in result["baselines"].items()}),
        Table("Linear probes by slot", slots, picture="lines"),
    ]
    for task, ablation in result["ablations"].items():
        label, without = _LABELS[task], enumerate(result["without_head"], start=1)
        after = {f"slot {k}": change(scores, k) for k, scores in enumerate(ablation["by_slot"])}
        shown += [
            layer_map(
                f"{label}: one head alone", [[s[task] for s in row] for row in result["by_head"]]
            ),
            layer_map(
                f"{label}: change in its slot without a head",
                [[change(scores, k)[label] for scores in row] for k, row in without],
            ),
            Table(f"Change with {head_name(*ablation['head'])} zeroed in the model", after, "+.3f"),
        ]
    return shown
