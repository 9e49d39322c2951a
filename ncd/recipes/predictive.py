"""The predictive recipe's contrastive losses: identify the last panel of one complete line, given the other line."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ncd.models.conv_predictor import SLOT_COUNT
from ncd.models.panel_indices import get_prediction_tasks
from ncd.models.regions.encoder import MEASURE_COUNT, Attributes
from ncd.models.regions.rules import marginalize_rules
from ncd.models.registry import create_model
from ncd.recipes.optim import create_muon_and_adam
from ncd.recipes.settings import RunSettings
from ncd.recipes.solver import ModelSolver, StepInputs
from ncd.runtime.whole_batch import gathered
from pipeline.problem import CONTEXT, PANELS

_IN_BATCH_NEGATIVES = 10  # keys from other problems, per task
_TABLE_LR_FACTOR = 10  # rules and other parameters outside layers must move further than the layers' weights
_BATCH_ENTROPY_WEIGHT = 1.3  # relative to the entropy within a problem
_BALANCE_FRACTION = 0.3  # after this fraction of the run, codes that no rule needs may become unused
_SLOT_LOGIT_SCALE = 3.0  # one slot has few features, so its logits are scaled up in the per-slot loss


def _compute_cross_entropy(scores: Tensor) -> Tensor:
    """Return the mean over the tasks for `scores` [tasks, ..., keys], in which key 0 is the positive."""
    return -scores.log_softmax(-1)[..., 0].mean(0)


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.log()).sum(-1)


def _compute_balance_loss(code_counts: Tensor) -> Tensor:
    """Reward few codes per problem and all codes per batch, so that two shapes do not collapse onto one code."""
    probabilities = F.normalize(code_counts.sum(1) + 1e-4, 1, -1)
    problem_entropy = _compute_entropy(probabilities).mean(0)
    return (problem_entropy - _BATCH_ENTROPY_WEIGHT * _compute_entropy(gathered(probabilities)[0].mean(0))).sum()


class RegionSolver(ModelSolver):
    """Trains `RegionModel`. `options` holds the predictive recipe's options, since `settings` may lack them."""

    regular = compares_problems = exact_pixels = True

    def __init__(self, settings: RunSettings, options: dict[str, Any]) -> None:
        super().__init__(settings)
        arguments = {name: options[name] for name in ("columns", "windows", "sets", "measure_weight")}
        self.model = create_model("regions", **arguments)
        self.neighbor_count, self.balance_weight = options["neighbours"], options["balance"]
        self.input_panel_count = CONTEXT + options["candidates"]

        # The positive key is first. The problem's other panels are hard negatives: they share its constant attributes.
        tasks = get_prediction_tasks(options["columns"])
        keys = [[task[5], *(index for index in range(self.input_panel_count) if index not in task)] for task in tasks]
        self.contexts = nn.Buffer(torch.tensor(tasks)[:, :5], persistent=False)
        self.problem_keys = nn.Buffer(torch.tensor(keys), persistent=False)

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        """Return [count, T, negatives, 2] from `generator`, which selects each negative's problem and panel."""
        shape = (count, len(self.contexts), _IN_BATCH_NEGATIVES, 2)
        return torch.rand(shape, generator=generator, device=generator.device)

    def _sample_keys(self, attributes: Attributes, noise: Tensor) -> Tensor:
        """Return [B, T, K] panel indices into the global batch. In-batch negatives come from the nearest layouts."""
        local_layouts = attributes.occupancy[:, :CONTEXT].mean(1).sqrt()
        layouts, offset = gathered(local_layouts)
        problem_indices = offset + torch.arange(len(local_layouts), device=noise.device)
        distances = (local_layouts[:, None] - layouts).square().sum(-1).scatter(1, problem_indices[:, None], torch.inf)
        neighbor_count = max(min(self.neighbor_count, len(layouts) - 1), 1)
        nearest = distances.argsort(dim=1, stable=True).gather(1, (noise[..., 0] * neighbor_count).long().flatten(1))
        panel_count = attributes.numbers.shape[1]
        negatives = nearest.view(noise.shape[:3]) * panel_count + (noise[..., 1] * CONTEXT).long()
        return torch.cat([problem_indices[:, None, None] * panel_count + self.problem_keys, negatives], -1)

    def _compute_contrastive_loss(self, attributes: Attributes, noise: Tensor) -> Tensor:
        """Sum the cross-entropies per attribute, per group of attributes, and over all attributes."""
        keys = self._sample_keys(attributes, noise)
        key_numbers, key_sets = (
            gathered(values)[0].flatten(0, 1).index_select(0, keys.flatten()).unflatten(0, keys.shape)
            for values in (attributes.numbers, attributes.sets)
        )
        scores = marginalize_rules(self.model.score_rules(attributes, self.contexts, key_numbers, key_sets))
        number_count, measure_count = self.model.encoder.number_count, self.model.encoder.measure_count
        attribute_losses = _compute_cross_entropy(scores.flatten(0, 1))
        weighted = (scores * self.model.compute_attribute_weights(attributes)).flatten(0, 1)
        per_measure = weighted[:, :measure_count].unflatten(1, (-1, MEASURE_COUNT)).sum(1)
        measure_loss = _compute_cross_entropy(per_measure).sum()
        count_and_set_loss, total = _compute_cross_entropy(weighted[:, measure_count:].sum(1)), weighted.sum(1)
        # With only the last term, a few easy attributes would suffice, and the others would be learned late or never.
        return (
            2 * attribute_losses[:number_count].mean()
            + attribute_losses[number_count:].sum()
            + measure_loss
            + count_and_set_loss
            + (_compute_cross_entropy(total) + _compute_cross_entropy(total[:, : self.problem_keys.shape[1]])) / 2
        )

    def loss(self, inputs: StepInputs) -> Tensor:
        """Return the contrastive and balance losses, plus the answer's cross-entropy if `inputs` has targets."""
        panel_count = self.input_panel_count if inputs.targets is None else PANELS
        attributes = self.model.encoder(inputs.panels[:, :panel_count])
        with torch.autocast(inputs.panels.device.type, enabled=False):
            decay = (1 - inputs.progress / _BALANCE_FRACTION).clamp(min=0)
            loss = self._compute_contrastive_loss(attributes, inputs.noise)
            loss = loss + self.balance_weight * decay * _compute_balance_loss(attributes.code_counts)
            if inputs.targets is not None:
                loss = loss + F.cross_entropy(self.model.score_candidates(attributes), inputs.targets)
        return loss

    def optimisers(self) -> list[torch.optim.Optimizer]:
        model, learning_rate = self.model, self.settings.learning_rate
        tables = [model.usual_trust, *model.encoder.parameters(recurse=False)]
        tables += [*model.number_rules.parameters(), *model.set_rules.parameters()]
        return create_muon_and_adam(model, learning_rate, {"params": tables, "lr": _TABLE_LR_FACTOR * learning_rate})


class ConvSolver(ModelSolver):
    """Trains `ConvPredictor` as `settings` specifies. All input panels of the global batch are the keys."""

    regular = supports_cuda_graph = compares_problems = True

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self.model = create_model("convolutions", columns=settings["columns"])
        tasks = get_prediction_tasks(settings["columns"])
        self.input_panel_count = 1 + max(map(max, tasks))
        self.tasks = nn.Buffer(torch.tensor(tasks), persistent=False)

    def loss(self, inputs: StepInputs) -> Tensor:
        """Return the cross-entropy over all slots plus the mean cross-entropy per slot, for `inputs`."""
        features = self.model.encode_panels(inputs.panels[:, : self.input_panel_count])
        mean, precision = self.model.predictor(features[:, self.tasks[:, :5]])
        global_features, offset = gathered(features)
        problem_indices = offset + torch.arange(len(features), device=features.device)
        targets = (problem_indices[:, None] * self.input_panel_count + self.tasks[:, 5]).flatten()
        with torch.autocast(features.device.type, enabled=False):
            # Up to a term that is constant in x, -precision * (x - mean)^2 is a dot product of two vectors.
            x = global_features.flatten(0, 1).flatten(-2)
            queries, keys = torch.cat([2 * mean * precision, -precision], -1).flatten(0, 1), torch.cat([x, x * x], -1)
            scores = queries.transpose(0, 1) @ keys.permute(1, 2, 0)  # [slots, predictions, panels]
            slot_loss = F.cross_entropy(_SLOT_LOGIT_SCALE * scores.flatten(0, 1), targets.repeat(SLOT_COUNT))
            return F.cross_entropy(scores.sum(0), targets) + slot_loss

    def optimisers(self) -> list[torch.optim.Optimizer]:
        return create_muon_and_adam(self.model, self.settings.learning_rate)
