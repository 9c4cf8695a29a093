"""Ways to ask whether an image shows a finding. All have the same answer: none is a negation."""

from collections.abc import Sequence
from typing import Any

from studylib.prompts.prompt import Prompt

CHOICES = ("yes", "no")
CANONICAL = "Is there {}?"
REGISTERS = {
    "lexical": (  # other words
        "Is {} present?",
        "Is {} visible?",
        "Is {} seen?",
        "Is {} evident?",
        "Is {} apparent?",
        "Is {} shown?",
        "Is {} demonstrated?",
        "Is {} observed?",
        "Is {} noted?",
        "Is {} detected?",
        "Is {} identified?",
        "Is {} depicted?",
    ),
    "syntactic": (  # another form of sentence
        "Can you see {}?",
        "Tell me whether there is {}.",
        "Would you say there is {}?",
        "{}: is it there?",
        "Can {} be seen?",
        "Say if there is {}.",
        "Do you find {}?",
        "I wonder if there is {}.",
        "Is it true that there is {}?",
        "As for {}, is it there?",
        "Could you tell if there is {}?",
        "State whether {} is there.",
    ),
    "scope": (  # says where to look
        "Is there {} in this image?",
        "Is there {} anywhere?",
        "Does this radiograph show {}?",
        "In this study, is there {}?",
        "Is there {} on this film?",
        "Does this patient have {}?",
        "Is there {} in the chest?",
        "Does any region show {}?",
        "On this view, is there {}?",
        "Is there {} here?",
        "Does the whole picture include {}?",
        "Is there {} somewhere in the thorax?",
    ),
    "specificity": (  # says what counts as evidence
        "Is there evidence of {}?",
        "Are there signs of {}?",
        "Is there radiographic evidence of {}?",
        "Are the findings consistent with {}?",
        "Are there features of {}?",
        "Do the appearances indicate {}?",
        "Is there any indication of {}?",
        "Are there imaging signs of {}?",
        "Is there {} of any degree?",
        "Do the findings point to {}?",
        "Is there {} of any kind?",
        "Does the evidence support {}?",
    ),
}
WORDINGS = (CANONICAL, *(wording for register in REGISTERS.values() for wording in register))


def expand(finding: str, wordings: Sequence[str] = WORDINGS) -> list[str]:
    """The questions about `finding`, a singular noun phrase such as "a nodule", canonical one first."""
    if not finding.strip():
        raise ValueError("A finding needs a name, such as 'pleural effusion'.")
    return [wording.format(finding.strip()) for wording in wordings]


def ask(finding: str, present: bool, *, cluster: str, image: Any = None) -> list[Prompt]:
    """One cluster: a yes-or-no prompt for each wording."""
    return [
        Prompt(text, CHOICES, int(not present), id=f"{cluster}/{i}", image=image, cluster=cluster)
        for i, text in enumerate(expand(finding))
    ]
