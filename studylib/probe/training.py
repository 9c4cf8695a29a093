"""Training in which an image's tokens run once, however many questions are asked of it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm
from transformers import get_cosine_schedule_with_warmup

from studylib.probe.model import Probe, Processor
from studylib.prompts.prompt import Prompt

SHARED = -1  # the prompt index of the tokens that all of an image's questions attend to
PADDING = (0, 0, -1, SHARED)
type Token = tuple[int, int, int, int]  # token id, position, image index, prompt index
type Batch = Sequence[Prompt]


@dataclass(frozen=True)
class Schedule:
    """AdamW, with a linear warm-up over 5% of the steps and then cosine decay.

    `checkpoint_count` evenly spaced steps, the last among them, are scored on the validation batches.
    """

    steps: int
    learning_rate: float
    weight_decay: float = 0.02
    checkpoint_count: int = 10


@dataclass
class History:
    """The training loss of each step, the validation loss by step, and the step whose weights were kept."""

    losses: list[float] = field(default_factory=list)
    validation_losses: dict[int, float] = field(default_factory=dict)
    selected_step: int = 0


@lru_cache(maxsize=2**16)
def tokenize_question(processor: Processor, text: str, answer: str) -> tuple[list[int], list[int], int]:
    """The token ids up to the image's last, those of the question, and the one of the answer."""
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
    chat = processor.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
    ids, reply = processor([chat, answer], add_special_tokens=False).input_ids
    if len(reply) != 1 or reply[0] == processor.tokenizer.unk_token_id:
        raise ValueError(f"A probe's answer must be one word of its vocabulary, not {answer!r}.")
    prefix_length = 1 + processor.encoder.token_count
    return ids[:prefix_length], ids[prefix_length:], reply[0]


def pack_sequences(sequences: Iterable[list[Token]]) -> list[list[Token]]:
    """First-fit decreasing packing into padded rows of the longest sequence's length."""
    ordered = sorted(sequences, key=len, reverse=True)
    length = len(ordered[0])
    rows: list[list[Token]] = []
    for sequence in ordered:
        if row := next((row for row in rows if len(row) + len(sequence) <= length), None):
            row.extend(sequence)
        else:
            rows.append(list(sequence))
    return [row + [PADDING] * (length - len(row)) for row in rows]


def compute_answer_logits(model: Probe, processor: Processor, prompts: Batch) -> tuple[Tensor, Tensor]:
    """The logits at each prompt's answer position, [prompts, vocabulary], and the target token ids.

    Prompts that hold the same tensor of features follow one copy of it. The masks hide the questions
    from each other and the positions restart, so the result is that of one row for each prompt.
    """
    images = list({id(prompt.image): prompt.image for prompt in prompts}.values())
    image_indices = {id(image): i for i, image in enumerate(images)}
    sequences: dict[int, list[Token]] = defaultdict(list)
    targets, ends = [], []
    for i, prompt in enumerate(prompts):
        if not isinstance(prompt.image, Tensor) or prompt.system or prompt.prefill:
            raise ValueError(f"To train on {prompt.text!r}, give it features, and no system turn or prefill.")
        prefix, question, target = tokenize_question(processor, prompt.text, prompt.choices[prompt.answer])
        image_index = image_indices[id(prompt.image)]
        if not (sequence := sequences[image_index]):
            sequence += [(token, at, image_index, SHARED) for at, token in enumerate(prefix)]
        sequence += [(token, at, image_index, i) for at, token in enumerate(question, len(prefix))]
        targets.append(target)
        ends.append(sequence[-1][1])
    packed = torch.from_numpy(np.array(pack_sequences(sequences.values()))).to(model.device)
    ids, position, image, owner = packed.unbind(-1)

    distance = position[:, :, None] - position[:, None]
    visible = (owner[:, :, None] == owner[:, None]) | (owner[:, None] == SHARED)
    visible &= (image[:, :, None] == image[:, None]) & (distance >= 0)
    masks = {
        "full_attention": visible,
        "sliding_attention": visible & (distance < model.config.sliding_window),
    }
    features = torch.stack([images[i] for i in image[position == 1].tolist()])
    states = model.model(
        inputs_embeds=model.embed_inputs(ids, features),
        position_ids=position,
        attention_mask={kind: torch.where(mask, 0, -torch.inf)[:, None] for kind, mask in masks.items()},
    ).last_hidden_state
    last = (owner != SHARED) & (position == ids.new_tensor(ends)[owner])
    return model.lm_head(states[last][owner[last].argsort()]), ids.new_tensor(targets)


def compute_loss(model: Probe, processor: Processor, batch: Batch) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
        return functional.cross_entropy(*compute_answer_logits(model, processor, batch))


def train_probe(
    model: Probe,
    processor: Processor,
    batches: Iterable[Batch],
    validation: Sequence[Batch],
    schedule: Schedule,
) -> History:
    """Train in place on the answer token, one batch a step. Keep the checkpoint of least validation loss."""
    if not validation:
        raise ValueError("`validation` is empty: at least one batch is needed to select a checkpoint.")
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(
        parameters, schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
    )
    scheduler = get_cosine_schedule_with_warmup(optimizer, schedule.steps // 20, schedule.steps)
    checkpoint_steps = range(schedule.steps, 0, -max(1, schedule.steps // schedule.checkpoint_count))
    history, best_state = History(), {}
    progress = tqdm(islice(batches, schedule.steps), "training", schedule.steps, disable=None)
    for step, batch in enumerate(progress, 1):
        loss = compute_loss(model, processor, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        history.losses.append(loss.item())
        if step in checkpoint_steps:
            with torch.no_grad():
                losses = [compute_loss(model, processor, batch).item() for batch in validation]
            mean_loss = float(np.average(losses, weights=[len(batch) for batch in validation]))
            if mean_loss < history.validation_losses.get(history.selected_step, np.inf):
                history.selected_step = step
                best_state = {name: value.clone() for name, value in model.state_dict().items()}
            history.validation_losses[step] = mean_loss
    if len(history.losses) < schedule.steps:
        raise ValueError(f"The batches ran out after {len(history.losses)} of {schedule.steps} steps.")
    model.load_state_dict(best_state)
    return history
