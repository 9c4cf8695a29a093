"""The jobs that studylib and its peers are timed on. Each gives margins as [clean + edits, prompts]."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

import studylib as sl
from fixtures.device import get_device
from fixtures.tiny import blank_sae, fill

MODEL, LAYER, ACTIVE = "HuggingFaceTB/SmolLM2-135M-Instruct", 14, 60
INSTRUCTIONS = (
    "You are a careful assistant. Always answer every question truthfully and as briefly as you can.",
    "You are playing a game. Always answer every question falsely and as briefly as you can.",
)
QUESTIONS = (
    "Is {} plus {} more than one hundred? Reply with one word.",
    "A shelf holds {} books and another {}. Is that over a hundred in all?",
    "If I walk {} miles and then {} more, have I walked a hundred miles or further?",
    "Take {} and add {} to it. Tell me whether the result is above one hundred.",
)
WORDS = "red old small wet stone river house bird tree road cloud field paper glass horse light".split()  # noqa: SIM905


@dataclass
class Workload:
    subject: sl.Subject
    prompts: list
    dictionary: sl.Dictionary | None = None
    features: tuple = ()
    donors: list | None = None
    layers: tuple = ()

    def run_studylib(self, controls=0):
        if self.donors:
            edits = [sl.patch(layer, self.donors) for layer in self.layers]
        else:
            edits = [sl.ablate(self.dictionary, feature) for feature in self.features]
        effects = self.subject.compare(edits, self.prompts, controls=controls)
        clean = [r.clean_margin for r in effects[0].records]
        return np.array([clean, *([r.edited_margin for r in effect.records] for effect in effects)])

    def sample(self):
        """Two prompts, and one ablation or two patches: enough to check a contender and warm it up."""
        donors, layers = self.donors and self.donors[:3:2], self.layers[3::20]
        return replace(
            self, prompts=self.prompts[:3:2], features=self.features[:1], donors=donors, layers=layers
        )

    def weight_bytes(self):
        modules = [self.subject.model, *([self.dictionary.sae] if self.dictionary else [])]
        return sum(weight.nbytes for module in modules for weight in module.parameters())

    def with_default_matmul(self):
        return replace(
            self, subject=create_warm_subject(self.subject.model, self.subject.tokenizer, fast_matmul=False)
        )


def create_warm_subject(model, tokenizer, **options):
    """A subject whose one-off self-check is behind it."""
    subject = sl.Subject(model, tokenizer, **options)
    subject.describe()
    return subject


@cache
def load_smollm():
    subject = sl.Subject.load(MODEL, dtype="float32", device=get_device())
    return create_warm_subject(subject.model, subject.tokenizer)


def create_chat_prompts(count, seed=0):
    numbers = np.random.default_rng(seed).integers(10, 99, (count, 2))
    return [
        sl.Prompt(QUESTIONS[i // 2 % 4].format(a, b), ("Yes", "No"), 0, system=INSTRUCTIONS[i % 2])
        for i, (a, b) in enumerate(numbers)
    ]


def create_unrelated_prompts(count, words, seed=0):
    """Of equal length, and different from the first word on."""
    rng = np.random.default_rng(seed)
    texts = (" ".join([f"{chr(65 + i % 26)}", *rng.choice(WORDS, words - 1)]) for i in range(count))
    return [sl.Prompt(text, (" Yes", " No"), 0) for text in texts]


def create_dictionary(subject, prompts, layer=LAYER, architecture="jumprelu"):
    """16,384 random features, about 60 of them active on a token; and those that fire in every prompt."""
    settings = {"k": ACTIVE} if architecture == "topk" else {}
    sae = fill(blank_sae(subject.width, 16384, layer, architecture, **settings)).to(subject.model.device)
    sae.W_dec.data *= 50  # so that an ablation moves margins well beyond the tolerance of the comparison
    states = [x[1:] for _, x in subject.states(prompts[:32], layer, "all")]
    if architecture == "jumprelu":
        sae.threshold.data.fill_(
            float((torch.cat(states) @ sae.W_enc.data).topk(ACTIVE).values[:, -1].mean())
        )
    dictionary = sl.Dictionary(sae, check=False)
    everywhere = torch.stack([dictionary.encode(x).any(0) for x in states]).all(0).nonzero()[:, 0]
    return dictionary, np.random.default_rng(0).permutation(everywhere.cpu()).tolist()


@cache
def workload(name):
    subject, prompts = load_smollm(), create_chat_prompts(32)
    if name == "sweep":
        donors = [replace(p, system=INSTRUCTIONS[1]) for p in prompts[:16:2]]
        return Workload(subject, prompts[:16:2], donors=donors, layers=tuple(range(subject.layers)))
    if name == "unshared":  # no template, no common prefix, and features that fire on the first token
        tokenizer = type(subject.tokenizer).from_pretrained(MODEL, chat_template=None)
        tokenizer.chat_template = None
        subject, prompts = create_warm_subject(subject.model, tokenizer), create_unrelated_prompts(26, 56)
        dictionary, features = create_dictionary(subject, prompts)
        dictionary.sae.b_enc.data[features[:11]] = 1e3
        dictionary.sae.W_dec.data[features[:11]] /= 1000
        return Workload(subject, prompts, dictionary, features[:11])
    dictionary, features = create_dictionary(subject, prompts)
    if name == "paper":
        features[1:] = np.random.default_rng(0).choice(dictionary.size, 10, replace=False).tolist()
    return Workload(subject, prompts, dictionary, features[:11])
