"""From a prompt to the tokens that the model reads and the tokens that are scored."""

import copy
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched, islice
from typing import Any

from studylib.models.chat import TEMPLATE_DATE, ChatTemplate, join_system_turn
from studylib.models.images import Image, Images
from studylib.models.joining import join_choices
from studylib.prompts.prompt import MAX_PROMPTS, Prompt

BATCH_SIZE = 1024  # texts in one call of the tokenizer
JOIN_TOKENS = 4  # this many final tokens of a prompt determine how a choice after it is tokenized
JOIN_CHARACTERS = 48  # the end of a text stands for all of it if it gives the same final tokens

type TokenIds = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    """`index` is the prompt's index in the caller's list. `text` is the rendered prompt, without an added BOS."""

    index: int
    prompt: Prompt
    text: str
    ids: tuple[int, ...]
    choices: tuple[tuple[int, ...], ...]
    image: Image | None = None
    bos_delimits_turns: bool = False  # as in SmolLM2, whose BOS is <|im_start|>

    @property
    def id(self) -> str:
        return str(self.index if self.prompt.id is None else self.prompt.id)

    @property
    def key(self) -> tuple[int, tuple[int, ...]]:
        """Equal for prompts that the model cannot tell apart, and adjacent when sorted for similar ones."""
        return (self.image.key if self.image else 0, self.ids)

    @property
    def length(self) -> int:
        """The longest sequence that scoring needs."""
        return len(self.ids) + max(map(len, self.choices), default=1) - 1


class PromptTokenizer:
    """Tokenizes as the model's own template and tokenizer do. It reads their settings again in each call.

    `add_bos` forces (True) or suppresses (False) the leading BOS. `template_options` are variables of the
    chat template, such as `enable_thinking`.
    """

    def __init__(
        self,
        processor: Any,
        model: Any,
        *,
        add_bos: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.processor, self.model, self.add_bos = processor, model, add_bos
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.images = Images(processor, model)
        self.template_options = copy.deepcopy(dict(template_options or {}))
        if not isinstance(add_bos, bool | None):
            raise TypeError(f"add_bos must be True, False or None, not {add_bos!r}.")
        if add_bos and self.tokenizer.bos_token_id is None:
            raise ValueError("add_bos=True, but the tokenizer has no BOS. Set tokenizer.bos_token.")
        self._get_template()

    @property
    def chat(self) -> Any:
        """The processor or tokenizer that has the chat template, or None."""
        return next((p for p in (self.processor, self.tokenizer) if getattr(p, "chat_template", None)), None)

    @property
    def context_length(self) -> int | None:
        config = self.model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # one longer prompt would change the table of its whole batch
            return int(rope["original_max_position_embeddings"])
        return getattr(config, "max_position_embeddings", None)

    @property
    def vocabulary_size(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    def describe(self) -> dict[str, Any]:
        """The settings that determine the tokens, for the provenance. None marks one that does not apply."""
        source = template.source if (template := self._get_template()) else ""
        options = self.template_options
        return {
            "add_bos": self.add_bos,
            "chat_template": f"sha256:{hashlib.sha256(source.encode()).hexdigest()[:12]}" if source else None,
            "template_options": json.dumps(options, sort_keys=True, default=repr) if options else None,
            "template_date": TEMPLATE_DATE.date().isoformat() if "strftime_now" in source else None,
        }

    def encode(self, prompts: Iterable[Prompt | str]) -> list[TokenizedPrompt]:
        """Tokenize `prompts`. A plain string is raw text, with no chat template and no choices."""
        items = _list_prompts(prompts)
        images = self.images.prepare([getattr(item, "image", None) for item in items])
        encoded = []
        for start in range(0, len(items), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            encoded += self._encode_batch(start, items[batch], images[batch])
        return encoded

    def render(self, prompt: Prompt | str) -> str:
        """The prompt in the model's own template, with its image as one placeholder."""
        if isinstance(prompt, str):
            return prompt
        template = self._get_template()
        return self._complete(prompt, template.render([prompt])[0] if template else None)

    def get_offsets(self, text: str) -> list[tuple[int, int]]:
        """The character range of each token of `text`."""
        encoding = self.tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
        return list(encoding["offset_mapping"])

    def _encode_batch(
        self, start: int, items: Sequence[Prompt | str], images: Sequence[Image | None]
    ) -> list[TokenizedPrompt]:
        template, limits = self._get_template(), (self.context_length, self.vocabulary_size)
        bos, default_prefix = self.tokenizer.bos_token, self._get_default_prefix()
        sample = template.render([Prompt("a")])[0].lstrip() if template else ""
        bos_delimits_turns = bool(bos) and sample.rfind(bos) > 0
        prompts = [Prompt(item, verbatim=True) if isinstance(item, str) else item for item in items]
        stripped = [prompt if bos_delimits_turns else _strip_bos(prompt, bos) for prompt in prompts]
        turns = {}
        if template:
            indices = [i for i, item in enumerate(items) if isinstance(item, Prompt)]
            turns = dict(zip(indices, template.render([stripped[i] for i in indices]), strict=True))
        texts, continuations, prefixes = [], [], []
        for i, prompt in enumerate(prompts):
            rendered = self._expand_image(self._complete(stripped[i], turns.get(i)), prompt, images[i])
            if self.add_bos is False and bos and not bos_delimits_turns:
                rendered = rendered.removeprefix(bos)
            text, endings = join_choices(rendered, prompt, starts_reply=i in turns and not prompt.prefill)
            if bos and text.startswith(bos):
                prefix: TokenIds = ()
            elif self.add_bos or stripped[i] is not prompt:
                prefix = (self.tokenizer.bos_token_id,)
            else:  # as in transformers: a tokenizer adds nothing to its own template, but a processor does
                prefix = () if i in turns and self.processor is self.tokenizer else default_prefix
            texts.append(text)
            continuations.append(endings)
            prefixes.append(prefix)
        text_ids = self._tokenize(texts)
        encoded = []
        for i, choices in enumerate(self._tokenize_choices(texts, text_ids, continuations)):
            ids = prefixes[i] + text_ids[i]
            tokens = TokenizedPrompt(
                start + i, prompts[i], texts[i], ids, choices, images[i], bos_delimits_turns
            )
            _validate_tokens(tokens, *limits)
            encoded.append(tokens)
        return encoded

    def _get_template(self) -> ChatTemplate | None:
        if self.chat is None and self.template_options:
            raise ValueError(f"template_options is {self.template_options}, but there is no chat template.")
        return None if self.chat is None else ChatTemplate(self.chat, self.template_options)

    def _get_default_prefix(self) -> TokenIds:
        """The special tokens that the tokenizer prepends. Those that it appends, such as EOS, are never used."""
        if self.add_bos is False:
            return ()
        encoding = self.tokenizer("a", return_special_tokens_mask=True)
        return tuple(encoding["input_ids"][: [*encoding["special_tokens_mask"], 0].index(0)])

    def _complete(self, prompt: Prompt, turns: str | None) -> str:
        """Append the prefill to the rendered `turns`, or to the plain text if there are none."""
        if turns is None:
            turns = ("" if prompt.image is None else self.processor.image_token) + join_system_turn(prompt)
        return turns + prompt.prefill

    def _expand_image(self, rendered: str, prompt: Prompt, image: Image | None) -> str:
        placeholder = self.processor is not self.tokenizer and getattr(self.processor, "image_token", None)
        if placeholder and rendered.count(placeholder) > bool(image):
            raise ValueError(
                f"Prompt {prompt.text[:60]!r} holds the image placeholder {placeholder!r}. Leave it out: "
                "the template places the prompt's `image`."
            )
        return rendered.replace(self.processor.image_token, image.text, 1) if image else rendered

    def _tokenize(self, texts: Iterable[str]) -> list[TokenIds]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        batches = (self.tokenizer(list(batch), **options) for batch in batched(texts, BATCH_SIZE))
        return [tuple(ids) for batch in batches for ids in batch["input_ids"]]

    def _tokenize_choices(
        self, texts: Sequence[str], text_ids: Sequence[TokenIds], continuations: Sequence[Sequence[str]]
    ) -> list[tuple[TokenIds, ...]]:
        """Tokenize each distinct continuation once for all the texts that end in the same tokens."""
        suffixes = [ids[-JOIN_TOKENS:] for ids in text_ids]
        contexts = dict(zip(suffixes, zip(texts, text_ids, strict=True), strict=True))
        tails = [text[-JOIN_CHARACTERS:] for text, _ in contexts.values()]
        for suffix, tail, ids in zip(list(contexts), tails, self._tokenize(tails), strict=True):
            if ids[-JOIN_TOKENS:] == suffix:
                contexts[suffix] = tail, ids
        keys = [[(s, e) for e in endings] for s, endings in zip(suffixes, continuations, strict=True)]
        results = {}
        for batch in batched(dict.fromkeys(key for row in keys for key in row), BATCH_SIZE):
            joined = self._tokenize(contexts[suffix][0] + ending for suffix, ending in batch)
            for (suffix, ending), ids in zip(batch, joined, strict=True):
                in_context = _remove_prefix(ids, contexts[suffix][1])
                results[suffix, ending] = in_context or self._tokenize_unmerged(ending)
        return [tuple(results[key] for key in row) for row in keys]

    def _tokenize_unmerged(self, ending: str) -> TokenIds:
        """Tokenize an `ending` that would merge with the prompt's last token.

        It follows a newline, because SentencePiece prepends a space to the start of a text.
        """
        newline, joined, alone = self._tokenize(["\n", "\n" + ending, ending])
        return _remove_prefix(joined, newline) or alone


def _list_prompts(prompts: Iterable[Prompt | str]) -> list[Prompt | str]:
    if isinstance(prompts, Prompt | str):
        raise TypeError("Pass a list of Prompt objects, not a single prompt.")
    items = list(islice(prompts, MAX_PROMPTS + 1))
    if not items:
        raise ValueError("There are no prompts. Pass at least one.")
    if len(items) > MAX_PROMPTS:
        raise ValueError(f"One call takes at most {MAX_PROMPTS:,} prompts. Split them over several calls.")
    for index, item in enumerate(items):
        if not isinstance(item, Prompt | str):
            raise TypeError(f"Prompt {index} is a {type(item).__name__}. Use studylib.Prompt.")
    return items


def _strip_bos(prompt: Prompt, bos: str | None) -> Prompt:
    """Remove BOS from the start of the text and of the system turn. Return `prompt` itself if it has none."""
    while bos and (prompt.text.startswith(bos) or (prompt.system or "").startswith(bos)):
        system = prompt.system and prompt.system.removeprefix(bos)
        prompt = replace(prompt, text=prompt.text.removeprefix(bos), system=system)
    return prompt


def _remove_prefix(ids: TokenIds, prefix: TokenIds) -> TokenIds:
    """The rest of `ids`, or () if they do not start with `prefix`."""
    return ids[len(prefix) :] if ids[: len(prefix)] == prefix else ()


def _validate_tokens(tokens: TokenizedPrompt, context_length: int | None, vocabulary_size: int) -> None:
    name = f"Prompt {tokens.id!r}"
    if not tokens.ids:
        raise ValueError(f"{name} has no tokens.")
    if not all(tokens.choices):
        raise ValueError(f"{name}: one of the choices {tokens.prompt.choices} has no tokens.")
    if context_length and tokens.length > context_length:
        raise ValueError(
            f"{name} needs {tokens.length} tokens, longer than the model's context of {context_length}."
        )
    if (max_id := max(map(max, (tokens.ids, *tokens.choices)))) >= vocabulary_size:
        raise ValueError(
            f"{name} has token {max_id}, but the model's vocabulary ends at {vocabulary_size - 1}. "
            "Use the model's own tokenizer."
        )
    if len(set(tokens.choices)) < len(tokens.choices):
        raise ValueError(f"{name}: two of the choices {tokens.prompt.choices} have identical tokens.")
