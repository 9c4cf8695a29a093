"""The probe with one row for each wording, through its own forward method."""

import torch

from studylib.probe.encoder import Encoder
from studylib.probe.model import Processor, build_word_tokenizer, create_probe
from studylib.prompts.wordings import CHOICES, expand

FINDINGS = ("effusion", "a lung nodule")


def random_probe(shape, *, grid, width, images):
    """A probe, its processor, and the features of some images."""
    generator = torch.Generator().manual_seed(0)
    features = list(torch.randn(images, 1 + grid**2, width, generator=generator))
    words = build_word_tokenizer([*CHOICES, *(text for finding in FINDINGS for text in expand(finding))])
    processor = Processor(words, Encoder("unused", pixels=0, grid=grid))
    return create_probe(shape, processor, features, seed=0), processor, features


def row_logits(model, processor, prompts):
    """As `compute_answer_logits`. Rows are padded on the right, where causal attention needs no mask."""
    inputs = processor([f"<bos><image>{p.text}<answer>" for p in prompts], [p.image for p in prompts])
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in inputs.input_ids], batch_first=True)
    ends, end_indices = torch.tensor([len(row) - 1 for row in inputs.input_ids]).unique(return_inverse=True)
    logits = model(ids, inputs.pixel_values, logits_to_keep=ends).logits[range(len(ids)), end_indices]
    return logits, torch.tensor(
        processor.tokenizer.convert_tokens_to_ids([p.choices[p.answer] for p in prompts])
    )


@torch.no_grad()
def row_margins(model, processor, prompts):
    logits, _ = row_logits(model, processor, prompts)
    yes, no = logits[:, processor.tokenizer.convert_tokens_to_ids(list(CHOICES))].T
    return (yes - no) * torch.tensor([1 - 2 * prompt.answer for prompt in prompts])


def gradients(logits_of, model, processor, prompts):
    loss = torch.nn.functional.cross_entropy(*logits_of(model, processor, prompts))
    return torch.autograd.grad(loss, list(model.parameters()))
