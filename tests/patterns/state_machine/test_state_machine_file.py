import pytest
from pydantic import BaseModel

from handrail import StateMachine, Workflow
from handrail.errors import DefinitionError
from handrail.patterns.state_machine.diagram import render_state_diagram


class Order(BaseModel):
    amount: int


def collect_problems(tmp_path, text, **code):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(DefinitionError) as raised:
        StateMachine.load(tmp_path / "m.yaml", data=Order, **code)
    return [(int(problem.source.rpartition(":")[2]), problem.message) for problem in raised.value.problems]


def assert_found(found, *expected):
    assert len(found) == len(expected), found
    for (line, message), (expected_line, part) in zip(sorted(found), expected, strict=True):
        assert (line, part in message) == (expected_line, True), message


def test_machine_file_reports_all_errors_by_line(tmp_path):
    text = """\
states:
  - name: new
    initial: true
  - name: open
    initial: true
    timeout: {after: 2d, event: expire}
  - name: island
  - name: done
    flow: nowhere
transitions:
  - {source: new, target: open, event: go}
  - {source: new, target: done, event: go, guard: amount > 1}
  - source: open
    target: don
    event: close
    guard: amont > 1
    action: log_state_chang
  - {source: new, target: done, event: expire}
  - {source: open, target: done, event: skip, guard: allowed()}
"""
    assert_found(
        collect_problems(tmp_path, text),
        (5, "Keep one initial state"),
        (6, 'no transition leaves it on "expire"'),
        (7, "unreachable"),
        (9, 'unknown flow "nowhere"'),
        (12, "ambiguous"),
        (14, 'Did you mean "done"'),
        (16, 'Did you mean "amount"'),
        (17, 'Did you mean "log_state_change"'),
        (18, "only a timer"),
        (19, 'unknown guard function "allowed"'),
    )


def test_machine_file_reports_structural_errors_by_line(tmp_path):
    text = """\
states:
  - name: a
    timeout: {after: 5ms, event: x}
transitions:
  - source: a
    event: x
    gaurd: user_role == 'admin'
"""
    assert_found(
        collect_problems(tmp_path, text),
        (3, "not a duration"),
        (5, '"target" is missing'),
        (7, 'mean "guard"'),
    )


def test_machine_file_requires_an_initial_state(tmp_path):
    assert_found(collect_problems(tmp_path, "states: [a]\ntransitions: []"), (1, "no initial state"))


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ("open('x')", "only a registered function"),
        ("data.model_dump()", "only a registered function"),
        ("data.__class__", "not a field"),
        ("[x for x in data]", "a guard cannot"),
        ("9 ** 9", "a guard cannot"),
        ("user_role = 'admin'", "not an expression"),
        ("ready", "Write ready()"),
        ("reason == 1", "write payload.reason"),
        ("", "at least 1 character"),
    ],
)
def test_machine_file_rejects_forbidden_guard_syntax(tmp_path, guard, message):
    transition = f'{{source: a, target: a, event: e, guard: "{guard}"}}'
    text = f"states: [{{name: a, initial: true}}]\ntransitions:\n- {transition}"
    assert_found(collect_problems(tmp_path, text, guards={"ready": lambda data: True}), (3, message))


def test_blank_guard_does_not_allow_the_transition(tmp_path):
    text = (
        "states: [{name: a, initial: true}]\ntransitions:\n- source: a\n  target: a\n  event: e\n  guard:\n"
    )
    assert_found(collect_problems(tmp_path, text), (6, "guard"))


def test_missing_machine_file_is_a_definition_error(tmp_path):
    with pytest.raises(DefinitionError, match=r"absent\.yaml"):
        StateMachine.load(tmp_path / "absent.yaml")


def test_diagram_shows_states_guards_and_timers(tmp_path):
    (tmp_path / "m.yaml").write_text(
        "states: [{name: a, initial: true, timeout: {after: 1 hour, event: lapse}}, b]\n"
        "transitions: [{source: a, target: b, event: go, guard: amount > 1},"
        " {source: a, target: b, event: lapse}]"
    )
    diagram = render_state_diagram(Workflow("m", StateMachine.load(tmp_path / "m.yaml", data=Order)).plan)
    assert [line.strip() for line in diagram.splitlines()[3:]] == [
        "[*] --> s0",
        "s0 --> s1: go [amount #62; 1]",
        "s0 --> s1: lapse (timer)",
        "s1 --> [*]",
    ]
