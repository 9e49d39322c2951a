"""Compare generated and real problems. `NCD_FULL_FIDELITY=1 pytest -s` prints the figures of docs/generators.md."""

import os

import numpy as np

FULL_FIDELITY = bool(os.environ.get("NCD_FULL_FIDELITY"))


def find_mismatched_features(real, generated):
    """Return the features whose means in `real` and `generated` differ by more than four standard errors.

    Both arguments have one dict of features per problem, which omits the features that do not apply to it.
    """
    z_scores = {}
    for name in sorted({name for features in (*real, *generated) for name in features}):
        expected, actual = (
            np.array([features[name] for features in sample if name in features], float) for sample in (real, generated)
        )
        standard_error = np.concatenate([expected, actual]).std() * np.sqrt(1 / len(expected) + 1 / len(actual))
        z_scores[name] = abs(expected.mean() - actual.mean()) / standard_error if standard_error else 0.0
        print(
            f"{name:60} real {expected.mean():.3f} (n={len(expected)}), generated {actual.mean():.3f}: "
            f"{z_scores[name]:.1f} standard errors"
        )
    print(f"{len(z_scores)} features; the largest difference is {max(z_scores.values()):.1f} standard errors")
    return {name: z_score for name, z_score in z_scores.items() if z_score > 4}
