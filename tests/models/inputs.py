"""Inputs for the tests of models and recipes."""

import numpy as np
import torch

from ncd.recipes.resolve import resolve_recipe
from pipeline.generator.problems import generate


def create_random_panels(problem_count, size):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (problem_count, 16, size, size), dtype=torch.uint8, generator=generator)


def generate_panels(dataset, indices):
    return torch.from_numpy(np.stack([generate(5, index, dataset).panels for index in indices]))


def build_solver(family, **options):
    return resolve_recipe(family, options).build_solver(torch.device("cpu"))
