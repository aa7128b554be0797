"""Hidden states with known structure, measured by the real metrics into rows of the alignment table."""

from functools import cache
from itertools import product

import numpy as np

from rayprh.metrics import graph_overlap, nearest_neighbours, overlap_estimate
from rayprh.seeding import derive_seed

STEP_COUNT = 6

# A scenario maps (model, training progress in [0, 1]) to the weights of the true state, the shared inputs
# and the model's encoder in its hidden states.


def converge_vits(model, progress):
    return (0, 0.3, 1) if "resnet" in model else converge_all(model, progress)


def converge_all(model, progress):
    return 1.5 * progress, 0.3, 1 - 0.5 * progress


def diverge_from_anchor(model, progress):
    return converge_all(model, 1 if model == "dinov2-s" else 1 - progress)


def return_to_encoders(model, progress):
    return 0, 0, 4 * progress


def build_side_columns(side, representation):
    """`representation` is (model, seed, space, epoch)."""
    return dict(
        zip((f"{side}_{name}" for name in ("model", "seed", "space", "epoch")), representation, strict=True)
    )


def list_comparisons(sweep, anchors):
    """Return (a, b, is_detailed) for each comparison that a study makes."""
    first_seed, final_epoch = sweep.seeds[0], sweep.train.epochs

    def list_representations(model, seed):
        is_continued = seed == first_seed and model in (sweep.train.later_encoders or sweep.encoders)
        epochs = [*sweep.train.measured_epochs, *sweep.train.later_epochs * is_continued]
        return [(model, seed, "encoder", None), *((model, seed, "predictor", epoch) for epoch in epochs)]

    comparisons = []
    for model, seed in product(sweep.encoders, sweep.seeds):
        representations = list_representations(model, seed)
        references = (representations[0], (None, None, "state", None), (None, None, "inputs", None))
        comparisons += product(representations, references, [False])
        for anchor in (*anchors, *sweep.align.other_anchors):
            is_main = anchor in anchors and seed == first_seed
            replicate = list_representations(anchor, first_seed + 1) if is_main and model == anchor else []
            for a in (*representations, *replicate):
                same_epoch = (anchor, seed, *a[2:])
                if same_epoch in list_representations(anchor, seed):
                    comparisons.append((a, same_epoch, False))
                if a[3] is not None:
                    comparisons.append((a, (anchor, seed, "predictor", final_epoch), False))
                if a[3] in (0, final_epoch) and is_main:
                    comparisons.append((a, same_epoch, True))
    return [(a, b, is_detailed) for a, b, is_detailed in dict.fromkeys(comparisons) if a != b]


def generate_alignment_rows(sweep, env, anchors, scenario, episode_count, seed, encoder_state_weight=0.5):
    """`encoder_state_weight` is the weight of the true state in every encoder's features."""
    episodes, k = np.repeat(np.arange(episode_count), STEP_COUNT), sweep.align.k

    @cache
    def sample_random_walks(*purpose):
        rng = np.random.default_rng(derive_seed(seed, env, *map(str, purpose)))
        steps = rng.normal(size=(episode_count, STEP_COUNT, 4))
        return (steps[:, :1] + 0.4 * steps.cumsum(axis=1)).reshape(-1, 4)

    def compute_features(model, training_seed, space, epoch):
        if model is None:
            return sample_random_walks(space)
        state, inputs = sample_random_walks("state"), sample_random_walks("inputs")
        encoder = np.hstack([encoder_state_weight * state, sample_random_walks("encoder", model)])
        if space == "encoder":
            return encoder
        weights = (*scenario(model, min(1, epoch / sweep.train.epochs)), 0.5)
        components = (state, inputs, encoder, sample_random_walks(model, training_seed, epoch))
        return np.hstack([weight * component for weight, component in zip(weights, components, strict=True)])

    @cache
    def compute_graph(representation, neighbors):
        groups = None if neighbors == "all" else episodes
        return nearest_neighbours(compute_features(*representation), 2 * k, groups=groups)

    def measure_overlap(a, b, neighbors="all", k=k):
        estimate = overlap_estimate(
            *(compute_graph(side, neighbors)[None, :, :k] for side in (a, b)), episodes
        )
        low, high = np.clip(estimate.interval(), 0, 1)
        return {"k": k, "value": estimate.value, "low": low, "high": high, "influence": estimate.influence}

    def generate_main_rows(a, b):
        for neighbors in ("all", "other_episodes"):
            shifted = (np.roll(compute_graph(b, neighbors), STEP_COUNT, axis=0) + STEP_COUNT) % len(episodes)
            null = graph_overlap(compute_graph(a, neighbors)[:, :k], shifted[:, :k])
            null_columns = {"null_mean": null, "null_95": null, "p_value": 0.5}
            yield measure_overlap(a, b, neighbors) | {"neighbours": neighbors} | null_columns

    def generate_detail_rows(a, b):
        yield from (measure_overlap(a, b, k=other_k) for other_k in (k // 2, 2 * k))
        yield (main := measure_overlap(a, b)) | {"pooling": "max"}
        for a_layer, b_layer in product(range(1, sweep.model.depth + 1), repeat=2):
            yield {
                "a_layer": a_layer,
                "b_layer": b_layer,
                "value": main["value"] / (1 + abs(a_layer - b_layer) / 3),
            }
        for power, metric in enumerate(("cka", "unbiased_cka", "cknna", "cycle_knn", "svcca"), start=2):
            yield {"metric": metric, "value": main["value"] ** (2 / power)}

    defaults = {"env": env, "metric": "mutual_knn", "pooling": "mean", "neighbours": "all", "k": k}
    defaults |= {"samples": len(episodes), "episodes": episode_count}
    return [
        defaults | build_side_columns("a", a) | build_side_columns("b", b) | row
        for a, b, is_detailed in list_comparisons(sweep, anchors)
        for row in (generate_detail_rows if is_detailed else generate_main_rows)(a, b)
    ]
