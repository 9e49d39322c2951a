"""The region model: an attribute encoder, learned rules, and learned weights that combine the attributes' scores."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ncd.models.panel_indices import get_answer_contexts, get_prediction_tasks
from ncd.models.regions.encoder import HIDDEN_SIZE, SET_SIZES, AttributeEncoder, Attributes, create_zero_linear
from ncd.models.regions.rules import NumberRules, SetRules, marginalize_rules
from pipeline.problem import CONTEXT, PANELS


class RegionModel(nn.Module):
    """Scores a candidate by the rules that fit both its line and the two complete lines.

    Args:
        columns: Whether to score columns as well as rows.
        windows: The number of attention windows, from 1 to 6.
        sets: Whether to use the set attributes as well as the numbers.
        measure_weight: The weight of the windows' measures in a candidate's score.
    """

    def __init__(self, *, columns: bool, windows: int = 6, sets: bool = True, measure_weight: float = 1.0) -> None:
        super().__init__()
        self.uses_sets, self.measure_weight = sets, measure_weight
        self.encoder = AttributeEncoder(windows)
        self.number_rules, self.set_rules = NumberRules(self.encoder.number_count), SetRules(SET_SIZES)
        attribute_count = self.encoder.number_count + (len(SET_SIZES) if sets else 0)
        self.trust = create_zero_linear(HIDDEN_SIZE, attribute_count)
        self.usual_trust = nn.Parameter(torch.full([attribute_count], -0.5))
        if not sets:
            self.set_rules.requires_grad_(False)
            self.encoder.strokes.requires_grad_(False)

        # Indexed by direction, then by example line. An example task predicts the last panel of that line.
        example_tasks = torch.tensor(get_prediction_tasks(columns)).view(-1, 2, 6).flip(1)
        self.example_tasks = nn.Buffer(example_tasks, persistent=False)
        self.answer_contexts = nn.Buffer(torch.tensor(get_answer_contexts(columns)).view(-1, 2, 5), persistent=False)
        self.candidate_indices = nn.Buffer(torch.arange(CONTEXT, PANELS).repeat(2, 1), persistent=False)

    def score_rules(self, attributes: Attributes, contexts: Tensor, key_numbers: Tensor, key_sets: Tensor) -> Tensor:
        """Return [B, T, attributes, K, rules] for T tasks with K keys each.

        `contexts` [T, 5] indexes the panels of `attributes`. `key_numbers` and `key_sets` are [B, T, K, ...].
        """
        scale = attributes.log_scales[:, contexts].mean(2, keepdim=True).exp()
        context_numbers = (scale * attributes.numbers[:, contexts]).flatten(0, 1)
        scores = [self.number_rules(context_numbers, (scale * key_numbers).flatten(0, 1))]
        if self.uses_sets:
            scores.append(self.set_rules(attributes.sets[:, contexts].flatten(0, 1), key_sets.flatten(0, 1)))
        return torch.cat(scores, 1).unflatten(0, key_numbers.shape[:2])

    def compute_attribute_weights(self, attributes: Attributes) -> Tensor:
        """Return positive weights [B, 1, attributes, 1], predicted from the context panels in `attributes`."""
        return F.softplus(self.usual_trust + self.trust(attributes.summary[:, :CONTEXT].mean(1)))[:, None, :, None]

    def score_candidates(self, attributes: Attributes) -> Tensor:
        """Return [B, 8] from the `attributes` of all 16 panels. Call this with autocast disabled."""

        def score_keys(contexts: Tensor, keys: Tensor) -> Tensor:
            return self.score_rules(attributes, contexts, attributes.numbers[:, keys], attributes.sets[:, keys])

        # One rule must lead from the other complete line to the example line, and from the example line to the third.
        scores = [
            marginalize_rules(score_keys(tasks[:, :5], tasks[:, 5:]) + score_keys(contexts, self.candidate_indices))
            for tasks, contexts in zip(self.example_tasks, self.answer_contexts, strict=True)
        ]
        weighted = (torch.cat(scores, 1) * self.compute_attribute_weights(attributes)).mean(1)
        measure_count = self.encoder.measure_count
        return self.measure_weight * weighted[:, :measure_count].sum(1) + weighted[:, measure_count:].sum(1)

    def forward(self, panels: Tensor) -> Tensor:
        """Return scores [B, 8] for uint8 `panels` [B, 16, S, S]."""
        attributes = self.encoder(panels)
        with torch.autocast(panels.device.type, enabled=False):
            return self.score_candidates(attributes)
