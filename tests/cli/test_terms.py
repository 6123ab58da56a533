import pytest

from handrail.cli.terms import format_label, format_step


@pytest.mark.parametrize(
    ("label", "info", "expected"),
    [
        ("lanes", {}, "run tools"),
        ("again", {}, "next iteration"),
        ("2", {}, "round 2"),
        ("again", {"rule": "retry"}, "again"),
        ("2", {"router": "function"}, "2"),
    ],
)
def test_format_label_translates_only_builtin_labels(label, info, expected):
    assert format_label({"label": label, "info": info}) == expected


def test_format_step_names_compensations():
    assert format_step("!undo/hotel") == "compensation/hotel"
