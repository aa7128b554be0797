"""The report's terms. The page defines each one in the first section that uses it."""

import re

from rayprh.report.items import Section, Table

# Term: (the pattern of its uses, its definition). Definitions are searched for later terms too.
_TERMS = {
    "World model": (
        "world model",
        "A frozen vision encoder and a trained predictor of its next features from past features and "
        "actions. A model has the name of its encoder unless the sweep names it.",
    ),
    "m-kNN": (
        "m-kNN",
        "Mutual k-nearest neighbors: the fraction of a held-out sample's k nearest neighbors that two "
        "representations have in common, averaged over samples and layers.",
    ),
    "Anchor": ("anchor", "The reference model with which the other models are compared."),
    "Baselines": (
        "no-op|oracle",
        "random takes random actions, no-op stays still, proprio is a controller that sees no image, and "
        "oracle plans on the true simulator.",
    ),
    "Rollout": ("rollout", "A prediction of several steps, each from the model's previous prediction."),
    "alpha": ("alpha", "The weight of proprio in the planning cost. At 0, the cost uses only images."),
    "Proprio": ("proprio", "Proprioception: the agent's own position and velocity, given with each image."),
    "Relative loss": (
        "relative loss",
        "Validation loss divided by the loss of copying the last frame. Lower is better.",
    ),
    "Null": ("null", "m-kNN after permuting whole episodes of one representation."),
    "ViTs": ("ViTs?", "Models on the paper's pretrained vision transformers: DINOv2, SigLIP and MAE."),
    "Increase": (
        "increase",
        "The paper's measure of convergence: the change in m-kNN with the trained anchor since epoch 1.",
    ),
    "Difference": ("m-kNN difference", "The ViTs' m-kNN with the anchor minus ResNet's."),
    "Dynamics alignment": (
        "dynamics alignment",
        "m-kNN when two models get the same last action, minus m-kNN when one gets its negation. Inputs "
        "that a model passes through cancel, which leaves agreement on how state and action combine.",
    ),
    "Stitch": (
        r"stitch\w*",
        "The first blocks of a front model joined to the later blocks of a back model by trained adapters. "
        "The split depth is the number of front blocks.",
    ),
    "Retention": (
        "retention",
        "A stitched model's success rate over the product of its two models' own rates.",
    ),
    "Interchange score": (
        "interchange",
        "The fraction of an action's effect on the back model's prediction that is recovered by linearly "
        "mapping its effect on the front model's hidden state. Nothing is trained by gradient descent.",
    ),
}


def _get_text(section: Section) -> str:
    texts = list(section.paragraphs)
    for item in section.items:
        texts += [item.title, item.caption]
        if isinstance(item, Table) and not item.is_collapsed:
            header, rows = item.get_visible_cells()
            texts += [*header, *(cell for row in rows for cell in row)]
    return "\n".join(texts)


def assign_definitions(sections: list[Section]) -> dict[str, dict[str, str]]:
    """Return, by section name, the definition of each term that no earlier section uses."""
    remaining_terms = dict(_TERMS)
    definitions: dict[str, dict[str, str]] = {}
    for section in sections:
        text, definitions[section.name] = _get_text(section), {}
        for term, (pattern, definition) in list(remaining_terms.items()):
            if re.search(rf"(?i)\b(?:{pattern})s?\b", text):
                definitions[section.name][term] = definition
                text += f"\n{definition}"
                del remaining_terms[term]
    return definitions
