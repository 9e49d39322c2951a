"""The supervised loss on labels and rule annotations, for a user's network."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ncd.recipes.settings import RunSettings
from ncd.recipes.solver import ModelSolver, StepInputs
from pipeline.errors import UserError, format_option
from pipeline.families import FAMILIES
from pipeline.problem import CANDIDATES


class SupervisedSolver(ModelSolver):
    """Trains an instance of `model_class`, which takes no arguments, as `settings` specifies."""

    def __init__(self, settings: RunSettings, model_class: Any) -> None:
        super().__init__(settings)
        if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
            option = format_option("model", settings["model"])
            raise UserError(f"{option} is not a subclass of torch.nn.Module. Pass a class that derives from it.")
        self.model = model_class()

    def _run_model(self, panels: Tensor) -> list[Tensor]:
        """Return the candidates' logits, followed by the rule columns' logits if the network predicts them."""
        output = self.model(panels.float().div_(255))
        return list(output) if isinstance(output, tuple | list) else [output]

    def try_out(self, panels: Tensor) -> None:
        count, family, name = len(panels), FAMILIES[self.settings.family], self.settings["model"]
        self.model.eval()
        with torch.no_grad():
            actual = [list(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in self._run_model(panels)]
        self.model.train()
        logits_shape, rules_shape = [count, CANDIDATES], [count, len(family.rule_columns)]
        if actual not in ([logits_shape], [logits_shape, rules_shape]):
            raise UserError(
                f"For a batch of {count} problems, {name} returns {' and '.join(map(str, actual))}. It must return "
                f"logits {logits_shape}, optionally followed by logits {rules_shape} for {family.title}'s rule columns."
            )
        if not self.get_trainable_parameters():
            raise UserError(f"{format_option('model', name)} has no trainable parameter. Set requires_grad on one.")

    def loss(self, inputs: StepInputs) -> Tensor:
        """Return the cross-entropy for `inputs`, plus Barrett et al.'s auxiliary loss on the union of the rules."""
        assert inputs.targets is not None and inputs.rules is not None
        logits, *rule_logits = (output.float() for output in self._run_model(inputs.panels))
        loss = F.cross_entropy(logits, inputs.targets)
        if not rule_logits or not inputs.rules.shape[1] or not self.settings["rule_weight"]:
            return loss
        rule_targets = inputs.rules.amax(1).float()
        is_annotated = rule_targets.amax(1, keepdim=True)
        rule_loss = F.binary_cross_entropy_with_logits(rule_logits[0], rule_targets, is_annotated)
        return loss + self.settings["rule_weight"] * rule_loss

    def scores(self, panels: Tensor) -> Tensor:
        return self._run_model(panels)[0]

    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Return AdamW, with the network's `parameter_groups()` if it defines that method."""
        parameters = self.get_trainable_parameters()
        groups: Any = [
            {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
            {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        if callable(get_user_groups := getattr(self.model, "parameter_groups", None)):
            groups = get_user_groups()
        learning_rate, weight_decay = self.settings.learning_rate, self.settings["weight_decay"]
        return [torch.optim.AdamW(groups, learning_rate, weight_decay=weight_decay, fused=True)]
