import pytest

from pipeline import UserError
from pipeline.families import PGM, RAVEN
from pipeline.selection import Selection
from tests.factories import create_panels, pack_sources, save_npz


def test_only_is_a_union_and_without_is_subtracted(raven_pack):
    def has_arithmetic_on_size(problem):
        return (problem.rules[:, 2] & problem.rules[:, 7]).any()

    expected = [
        index
        for index, problem in enumerate(raven_pack)
        if problem.split == "train"
        and problem.group in ("center_single", "distribute_nine")
        and not has_arithmetic_on_size(problem)
    ]
    actual = raven_pack.select("train", only=["center", "Distribute_Nine"], without=["size + ARITHMETIC"])
    assert actual.tolist() == expected and 0 < len(expected) < 12


def test_joined_columns_must_match_in_one_rule(pgm_pack):
    assert pgm_pack.select(only="line+xor").tolist() == [
        index for index, problem in enumerate(pgm_pack) if (problem.rules[:, 1] & problem.rules[:, 8]).any()
    ]
    assert len(pgm_pack.select(only=["shape"])) == len(pgm_pack.select(only=["Neutral"])) == 25
    with pytest.raises(UserError, match="matches none"):
        pgm_pack.select(only=["shape+line"])


def test_fractions_are_nested_and_depend_on_seed(raven_pack):
    tenth, half = (raven_pack.select("all", fraction=fraction, seed=4).tolist() for fraction in (0.1, 0.5))
    assert (len(tenth), len(half)) == (7, 35) and set(tenth) < set(half) and half == sorted(half)
    assert half != raven_pack.select("all", fraction=0.5, seed=5).tolist()


def test_selection_equality_ignores_spelling_and_order():
    selection = Selection.from_options(RAVEN, ["l-r", "center_single", "Center"], ["size+arithmetic"], 0.25)
    assert selection == Selection.from_options(RAVEN, ["CENTER", "L-R"], ["Arithmetic+Size"], 0.25)
    assert selection.description == "only Center or L-R, without Arithmetic+Size, a fraction of 0.25"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"only": ["Centre"]}, "`only` value 'Centre'.*Center, 2x2Grid.*Constant, Progression"),
        ({"without": ["XOR"]}, "`without` value 'XOR'"),
        ({"only": [""]}, "Unknown `only` value '' for RAVEN"),
        ({"only": ["Center"], "without": ["Center"]}, "matches none.*Center, 2x2Grid"),
        ({"fraction": 0.001}, "matches none"),
        ({"fraction": 10}, "at most 1"),
        ({"fraction": float("nan")}, "greater than 0"),
    ],
)
def test_invalid_selection_error_lists_valid_values(raven_pack, arguments, expected_message):
    with pytest.raises(UserError, match=expected_message):
        raven_pack.select("test", **arguments)


@pytest.mark.parametrize(
    ("value", "missing_metadata"), [("Arithmetic", "rule annotations"), ("Center", "configuration")]
)
def test_filter_rejects_unannotated_problems(tmp_path, value, missing_metadata):
    unannotated_pack = pack_sources(
        save_npz(tmp_path / "RAVEN_0_train.npz", {"image": create_panels(0)}), tmp_path / "pack"
    )
    with pytest.raises(UserError, match=f"have no {missing_metadata}"):
        unannotated_pack.select(without=[value])


def test_describe_rules_formats_relation_subject_and_component():
    line_type_xor, number_union = [0, 1, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0], [1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1]
    assert PGM.describe_rules([line_type_xor, number_union, [0] * 12], "neutral") == [
        "XOR on line type",
        "consistent union on shape number",
    ]
    rules = [[1, 0, 0, 0, 1, 1, 0, 0, 0], *[[0] * 9] * 5, [0, 0, 0, 1, 0, 0, 0, 1, 0]]
    assert RAVEN.describe_rules(rules, "in_center_single_out_center_single") == [
        "outer: constant on number and position",
        "inner: distribute three on size",
    ]
