"""Learned rules, which score one attribute's values in two lines of three panels.

Rules are initialized randomly and shared by all attributes of one kind. In each of T tasks, the first five panels are
the context, and K keys are scored as the sixth. Both modules return [T, attributes, K, rules]; higher is a better fit.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_RULE_COUNT = 24
_CONTEXT_LENGTH = 5
_EQUATION_COUNT = 4  # per rule on numbers
_TRANSITION_COUNT = 8  # rules on sets that are transition matrices; the others are lookup tables
_TABLE_COUNT = _RULE_COUNT - _TRANSITION_COUNT


def marginalize_rules(rule_scores: Tensor) -> Tensor:
    """Return the log-sum-exp of `rule_scores` over the last axis."""
    maximum = rule_scores.detach().amax(-1)
    # Most rules score very low, and a CPU's `exp` is three times slower when it underflows.
    return maximum + (rule_scores - maximum[..., None]).clamp(min=-30).exp().sum(-1).log()


class NumberRules(nn.Module):
    """Rules on `number_count` numbers. Each is a linear system in the six values, scored by negative squared error."""

    def __init__(self, number_count: int) -> None:
        super().__init__()
        coefficients = 0.3 * torch.randn(_RULE_COUNT, _EQUATION_COUNT, _CONTEXT_LENGTH + 1)
        self.coefficients = nn.Parameter(coefficients - coefficients.mean(-1, keepdim=True))
        self.strictness = nn.Parameter(torch.zeros(_RULE_COUNT, 1, 1))
        self.shared_prior = nn.Parameter(torch.zeros(_RULE_COUNT))
        self.prior = nn.Parameter(torch.zeros(number_count, _RULE_COUNT))

    def forward(self, context: Tensor, keys: Tensor) -> Tensor:
        """Score `keys` [T, K, numbers] after `context` [T, 5, numbers]."""
        # The values are far from zero, so their common component is damped, or it would dominate their differences.
        coefficients = (self.coefficients - 0.9 * self.coefficients.mean(-1, keepdim=True)) * self.strictness.exp()
        context_weights, key_weights = coefficients[..., :_CONTEXT_LENGTH], coefficients[..., _CONTEXT_LENGTH]
        # The score is quadratic in the key, which is cheap for many keys. Centering minimizes the rounding error.
        origin = context.detach().mean(1, keepdim=True).mT
        errors = torch.einsum("qcn,rec->qnre", context, context_weights) + origin[..., None] * key_weights
        constant = self.prior + 2 * self.shared_prior - errors.square().sum(-1)
        polynomial = [constant, -2 * (errors * key_weights).sum(-1), -key_weights.square().sum(-1).expand_as(constant)]
        x = keys.mT - origin
        return torch.stack([torch.ones_like(x), x, x * x], -1) @ torch.stack(polynomial, -2)


class SetRules(nn.Module):
    """Rules on sets of the given `sizes`. Each is a lookup table or a transition matrix.

    A table scores each element by its membership in the six panels. A transition matrix (`moves`) scores each pair of
    elements in consecutive panels of a line.
    """

    def __init__(self, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.sizes = sizes
        self.tables = nn.Parameter(0.2 * torch.randn(2**_CONTEXT_LENGTH, 2, _TABLE_COUNT))  # [context, key, table]
        self.moves = nn.ParameterList(0.05 * torch.randn(size, _TRANSITION_COUNT, size) for size in sizes)
        self.move_costs = nn.Parameter(torch.full((len(sizes), _TRANSITION_COUNT), 0.1))  # per element of each panel
        self.prior = nn.Parameter(torch.zeros(len(sizes), _RULE_COUNT))
        self.transition_indices = nn.Buffer(torch.tensor([[0, 1, 3], [1, 2, 4]]), persistent=False)  # from, to

    def _look_up_tables(self, context: Tensor) -> Tensor:
        """Return [T, elements, 2 * tables]: each element's score if it is absent from the key, and its gain if not."""
        patterns = torch.stack([1 - context[:, 0], context[:, 0]])
        for membership in context.unbind(1)[1:]:
            included = patterns * membership
            patterns = torch.cat([patterns - included, included])
        # An element that is in no panel scores 0, so the score does not depend on the size of the set.
        absent, present = F.pad(self.tables[1:, 0], (0, 0, 1, 0)), self.tables[:, 1]
        scores = patterns.flatten(1).T @ torch.cat([absent, present - absent], -1)
        return scores.unflatten(0, (len(context), -1))

    def _score_set(self, index: int, context: Tensor, keys: Tensor, table_scores: Tensor) -> Tensor:
        absent_scores, table_gains = table_scores.split(_TABLE_COUNT, -1)
        transitions, cost = 2 * self.moves[index], self.move_costs[index]
        before, after = (context[:, indices] for indices in self.transition_indices)
        last = context[:, -1]
        pair_scores = (before.mT @ after).flatten(1) @ transitions.transpose(1, 2).flatten(0, 1)
        element_count = (before + after).sum((1, 2)) + last.sum(1)
        transition_gains = (last @ transitions.flatten(1)).unflatten(1, (_TRANSITION_COUNT, -1)).mT - cost
        bias = torch.cat([absent_scores.sum(1), pair_scores - cost * element_count[:, None]], -1) + self.prior[index]
        return bias[:, None] + keys @ torch.cat([table_gains, transition_gains], -1)

    def forward(self, context: Tensor, keys: Tensor) -> Tensor:
        """Score `keys` [T, K, elements] after `context` [T, 5, elements]. The sets are concatenated."""
        contexts, key_sets = context.split(self.sizes, 2), keys.split(self.sizes, 2)
        sets = zip(contexts, key_sets, self._look_up_tables(context).split(self.sizes, 1), strict=True)
        return torch.stack([self._score_set(index, *tensors) for index, tensors in enumerate(sets)], 1)
