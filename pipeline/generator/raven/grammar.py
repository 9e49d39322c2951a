"""The RAVEN grammar: the components of each configuration, their slots, and the attribute levels of entities."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

# These tables are indexed by level.
VERTEX_COUNTS = (3, 4, 5, 6, 0)  # triangle, square, pentagon, hexagon, circle
SIZES = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
GRAYS = (255, 224, 196, 168, 140, 112, 84, 56, 28, 0)
ANGLES = (-135, -90, -45, 0, 45, 90, 135, 180)

Entity = tuple[int, ...]  # levels of type, size, color and angle
ENTITY_ATTRIBUTES = ("Type", "Size", "Color")  # the first three fields of an entity; no rule applies to the angle
Layout = dict[int, Entity]  # one component of one panel, from slot index to entity
Panel = tuple[Layout, ...]  # one layout per component


class Slot(NamedTuple):
    """A square for one entity, with center (`row`, `column`) and length `side` as fractions of the panel size."""

    row: float
    column: float
    side: float


@dataclass(frozen=True)
class Component:
    """A group of `slots` with common rules, and the levels (`sizes`, `colors`) allowed for their entities."""

    slots: tuple[Slot, ...]
    sizes: range = range(len(SIZES))
    colors: range = range(len(GRAYS))

    @property
    def entity_levels(self) -> tuple[range, range, range, range]:
        return range(len(VERTEX_COUNTS)), self.sizes, self.colors, range(len(ANGLES))

    def get_levels(self, attribute: str) -> range:
        """Return the allowed levels of `attribute`, or the allowed entity counts for Number and Position."""
        if attribute in ENTITY_ATTRIBUTES:
            return self.entity_levels[ENTITY_ATTRIBUTES.index(attribute)]
        return range(1, len(self.slots) + 1)


def _create_grid(centers: tuple[float, ...], side: float) -> tuple[Slot, ...]:
    return tuple(Slot(row, column, side) for row in centers for column in centers)


def _create_component(row: float, column: float, side: float) -> Component:
    return Component((Slot(row, column, side),))


_OUTER = Component(_create_grid((0.5,), 1), sizes=range(3, 6), colors=range(1))

COMPONENTS: dict[str, tuple[Component, ...]] = {
    "center_single": (_create_component(0.5, 0.5, 1),),
    "distribute_four": (Component(_create_grid((0.25, 0.75), 0.5)),),
    "distribute_nine": (Component(_create_grid((0.16, 0.5, 0.83), 0.33)),),
    "left_center_single_right_center_single": (_create_component(0.5, 0.25, 0.5), _create_component(0.5, 0.75, 0.5)),
    "up_center_single_down_center_single": (_create_component(0.25, 0.5, 0.5), _create_component(0.75, 0.5, 0.5)),
    "in_center_single_out_center_single": (_OUTER, _create_component(0.5, 0.5, 0.33)),
    "in_distribute_four_out_center_single": (_OUTER, Component(_create_grid((0.42, 0.58), 0.15), sizes=range(2, 6))),
}


def replace_level(entity: Entity, field: int, level: int) -> Entity:
    """Return a copy of `entity` with `level` at index `field`."""
    return (*entity[:field], level, *entity[field + 1 :])


def sample_entities(rng: Random, levels: Sequence[range], count: int) -> list[Entity]:
    """Sample `count` entities, given the allowed `levels` of each field."""
    return list(zip(*(rng.choices(allowed, k=count) for allowed in levels), strict=True))
