"""The model under study."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from studylib.engine.edit import Edit
from studylib.engine.engine import Engine
from studylib.engine.executor import BatchExecutor
from studylib.engine.generation import Scope, Scorer, generate_replies
from studylib.engine.measure import measure_edits
from studylib.engine.metrics import MetricFunction, validate_metrics
from studylib.engine.plan import Plan, validate_control_count
from studylib.engine.records import describe_questions
from studylib.engine.runs import create_reducer
from studylib.engine.scheduler import Progress
from studylib.engine.token_highlight import Marked, highlight_tokens
from studylib.evidence.effect import Effect
from studylib.evidence.family import build_family
from studylib.evidence.gate import Gate
from studylib.evidence.records import Score
from studylib.evidence.scores import Scores
from studylib.models.hook_points import HookPoints, is_single, parse_hook_points
from studylib.models.language_model import LanguageModel, Precision
from studylib.models.loading import get_commit, load_model
from studylib.models.positions import Positions
from studylib.models.tokenization import PromptTokenizer, TokenizedPrompt
from studylib.prompts.prompt import Prompt

type Prompts = Sequence[Prompt | str]


class Subject:
    """A stock transformers decoder with its tokenizer, or a vision-language model with its processor.

    The model is never changed, and its weights are neither converted nor copied. `seed` fixes shams and
    controls, and `batch_tokens` bounds the tokens in one pass. On half-precision weights, `precision` is
    "float32" for float32 activations and products, or "native" for the model's own rounding.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        gate: Gate | None = None,
        seed: int = 0,
        batch_tokens: int | None = None,
        precision: Precision = "float32",
        fast_matmul: bool = True,
        add_bos: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.tokenizer, self.gate, self.seed = model, tokenizer, gate or Gate(), seed
        wrapped = LanguageModel(model, precision=precision, fast_matmul=fast_matmul)
        prompt_tokenizer = PromptTokenizer(
            tokenizer, wrapped.module, add_bos=add_bos, template_options=template_options
        )
        self.engine = Engine(wrapped, prompt_tokenizer, batch_tokens)
        self.revision: str | None = None  # known only for a model that `load` took from the hub
        self.layers, self.width = wrapped.layer_count, wrapped.width

    @classmethod
    def load(
        cls,
        name: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str | None = None,
        device: Any = None,
        revision: str | None = None,
        **options: Any,
    ) -> "Subject":
        """From the hub or a directory, on a GPU if there is one. There, a half-precision checkpoint keeps its dtype."""
        subject = cls(*load_model(name, dtype, device, revision), **options)
        subject.revision = get_commit(name, revision)
        return subject

    def measure(
        self,
        edit: Edit,
        prompts: Prompts,
        *,
        controls: int | Sequence[Edit] = 20,
        metrics: Mapping[str, MetricFunction] | None = None,
        direct: bool = True,
    ) -> Effect:
        """What `edit` does to `prompts`, against that many norm-matched controls or against the given edits.

        Each of `metrics` is a `function(logits, prompts)` of last-token logits, [prompts, vocabulary]. With
        `direct`, an edit of heads, sublayers or neurons also has its direct effect on the logits measured.
        """
        return self.compare([edit], prompts, controls=controls, metrics=metrics, direct=direct)[0]

    def compare(
        self,
        edits: Sequence[Edit],
        prompts: Prompts,
        *,
        controls: int | Sequence[Edit] = 20,
        metrics: Mapping[str, MetricFunction] | None = None,
        direct: bool = True,
    ) -> list[Effect]:
        """One effect for each edit, as a family, with all common work done once."""
        if not (edits := list(edits)):
            raise ValueError("There are no edits to compare.")
        functions, encoded = validate_metrics(metrics), self._encode_scorable(prompts)
        return build_family(
            measure_edits(
                self.engine, edits, encoded, controls, functions, self.gate, self.seed, direct=direct
            )
        )

    def generate(
        self,
        edit: Edit,
        prompts: Prompts,
        score: Scorer,
        *,
        scope: Scope,
        max_new_tokens: int = 32,
        controls: int = 20,
    ) -> Effect:
        """What `edit` does to greedy replies. `score(prompt, reply)` is a number, or whether the reply is right.

        The `scope` is the edit's own positions in the "prompt", every "new" token, or "both".
        """
        plan = Plan(self.engine, [edit], self._encode_unique(prompts), self.seed)
        records = generate_replies(
            plan, edit, score, scope, max_new_tokens, validate_control_count(controls), self.gate
        )
        return Effect(f"{edit.name}, generating with scope {scope!r}", records, self.gate, edit.is_complete)

    def show(self, edit: Edit, prompts: Prompts) -> list[Marked]:
        """Each rendered prompt, which prints with [[brackets]] around the tokens that `edit` changed."""
        return highlight_tokens(Plan(self.engine, [edit], self._encode_scorable(prompts), self.seed), edit)

    def score(self, prompts: Sequence[Prompt]) -> Scores:
        """The answers with no edit."""
        encoded = self._encode_unique(prompts)
        if tokens := next((t for t in encoded if not t.choices), None):
            raise ValueError(f"Prompt {tokens.id!r} has no choices. Give it some, or use Subject.generate.")
        questions = describe_questions(encoded, by_answer=True)  # an audit's cluster is one question

        def work(executor: BatchExecutor, _: Progress) -> list[Score]:
            clean = create_reducer(executor, {}).clean
            assert clean.margin is not None
            return [
                Score(
                    **questions[tokens.index],
                    choice=int(clean.choice[i]),
                    margin=float(clean.margin[i]),
                    log_probs=tuple(clean.log_probs[i, : len(tokens.choices)].tolist()),
                )
                for i, tokens in enumerate(executor.batch.prompts)
            ]

        scores = {
            t.index: score for t, score in self.engine.map(work, encoded, "scores", journal_inputs="score")
        }
        return Scores(tuple(scores[index] for index in range(len(encoded))))

    def states(
        self, prompts: Prompts, layers: HookPoints, positions: Positions = "last"
    ) -> Iterator[tuple[int, Tensor]]:
        """Each prompt's index and float32 activations, [tokens, width] or [points, tokens, width], in batch order."""
        encoded, points = self.encode(prompts), parse_hook_points(layers)
        locations = [self.engine.locate(point) for point in points]
        if len(widths := {location.width for location in locations}) > 1:
            raise ValueError(
                f"The hook points have different widths, {sorted(widths)}. Read each kind separately."
            )
        results = self.engine.read_activations(
            encoded, locations, self.engine.select_positions(positions, encoded)
        )
        return ((tokens.index, x[0] if is_single(layers) else torch.stack(x)) for tokens, x in results)

    def last_states(self, prompts: Prompts, layers: HookPoints) -> Tensor:
        """Activations at each prompt's last token: [prompts, width] or [prompts, points, width]."""
        by_index = dict(self.states(prompts, layers))
        return torch.stack([by_index[index][..., 0, :] for index in range(len(by_index))])

    def encode(self, prompts: Prompts) -> list[TokenizedPrompt]:
        """The tokens of each rendered prompt and of its choices."""
        return self.engine.encode(prompts)

    def describe(self) -> dict[str, Any]:
        """What a reader needs to know of the model to repeat a run."""
        model = self.engine.model
        model.validate_cache()
        name, reason = model.module.config.name_or_path, self.engine.get_fallback_reason()
        return {
            "model": Path(name).name if Path(name).is_absolute() else name or model.name,
            "revision": self.revision,
            "architecture": model.name,
            "dtype": str(model.module.dtype).removeprefix("torch."),
            "precision": model.describe_precision(),
            "device": model.device.type,
            "attention": model.config._attn_implementation,
            "pass": f"plain, because {reason}" if reason else "shared prefixes",
            "seed": self.seed,
            **self.engine.tokenizer.describe(),
        }

    def get_fingerprint_inputs(self) -> object:
        engine = self.engine
        options = (
            engine.batch_tokens,
            engine.model.precision,
            engine.tokenizer.add_bos,
            engine.tokenizer.template_options,
        )
        return engine.model.module, self.tokenizer, self.gate, self.seed, options

    def _encode_unique(self, prompts: Prompts) -> list[TokenizedPrompt]:
        encoded = self.encode(prompts)
        prompt_id, count = Counter(tokens.id for tokens in encoded).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} prompts have the id {prompt_id!r}. Each needs its own.")
        return encoded

    def _encode_scorable(self, prompts: Prompts) -> list[TokenizedPrompt]:
        encoded = self._encode_unique(prompts)
        texts = [tokens for tokens in encoded if not tokens.choices]
        if 0 < len(texts) < len(encoded):
            raise ValueError(
                f"Prompt {texts[0].id!r} has no choices, but others have. Measure the two kinds separately."
            )
        if tokens := next((t for t in texts if not set(t.ids[1:]) - {self.engine.model.image_token}), None):
            raise ValueError(f"Prompt {tokens.id!r} has no choices and only one token, so it has no loss.")
        return encoded
