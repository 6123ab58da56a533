import pytest

from handrail.errors import ConflictError, DefinitionError, InvalidInputError
from handrail.patterns.intent_router.examples import Example, read_examples, read_synonyms, write_examples
from tests.support.intents import build_intent_router

EXPECTED = [("Où est, mon colis", "delivery"), ("007", "billing")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", 'text,label\n"Où est, mon colis",delivery\n007,billing\n'.encode()),
        (
            "excel.csv",
            "Examples\r\n\r\n Label ;TEXT\r\nDelivery;Où est, mon colis\r\nbilling;007".encode("utf-8-sig"),
        ),
        ("lists.yaml", "delivery:\n  - Où est, mon colis\nbilling: 007\n".encode()),
        (
            "rows.yaml",
            "- {Text: 'Où est, mon colis', label: delivery}\n- {text: 007, label: billing}".encode(),
        ),
    ],
)
def test_examples_load_from_common_formats(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read_examples(name, tmp_path, ["billing", "delivery"]) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nhello,billing\nhi,\n", r'a.csv:3: "label" is missing'),
        ("a.csv", "text,label\nhello, there,billing\n", r"a.csv:C2: .*in quotes"),
        ("a.csv", "message,intent\nhello,billing\n", "no column for text, label"),
        ("a.csv", "text,label\n", "no examples"),
        ("a.yaml", "billing:\n  - fine\n  - Question: why\n", r'a.yaml:3: "text" must be text.*quotes'),
        ("a.yaml", "billing:\n", '"text" is missing'),
    ],
)
def test_examples_report_errors_with_their_location(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises((DefinitionError, InvalidInputError), match=message):
        read_examples(name, tmp_path)


@pytest.mark.parametrize("name", ["new.csv", "new.yaml"])
def test_exported_examples_round_trip_and_escape_formulas(name, tmp_path):
    texts = ["=1+1", "@all", "-5", "#N/A", 'a, "b"\nc; d', "true", "1.50", "退款"]
    examples = [Example(text, "billing") for text in texts]
    write_examples(examples, tmp_path / name)
    assert read_examples(name, tmp_path) == examples
    assert name == "new.yaml" or '"\'=1+1"' in (tmp_path / name).read_text()
    with pytest.raises(ConflictError):
        write_examples(examples, tmp_path / name)


def test_synonyms_replace_whole_words_once(tmp_path):
    (tmp_path / "s.csv").write_text('term,synonyms\ncredit card,"CC, card"\n退款,退钱\n')
    synonyms = read_synonyms("s.csv", tmp_path)
    assert (
        synonyms.apply("My ＣＣ account, credit card; 我要退钱")
        == "my credit card account, credit card; 我要退款"
    )


def test_keywords_follow_synonyms_and_match_chinese():
    topic = build_intent_router(keywords={"billing": ["money back", "退款"]}, synonyms={"money": ["cash"]})
    labels = [topic.classify(text).label for text in ("Cash, back!", "我要退款", "money backlog")]
    assert labels == ["billing", "billing", None]


def test_keywords_accept_a_decision_table_and_ignore_its_default(tmp_path):
    (tmp_path / "rules.yaml").write_text(
        """
rules:
  - {action: delivery, conditions: [{field: text, operator: matches, value: 'ZX[0-9]{4}'}]}
  - {action: billing}
"""
    )
    topic = build_intent_router(keywords=tmp_path / "rules.yaml")
    assert [topic.classify(text).label for text in ("about ZX1234", "about nothing")] == ["delivery", None]


def test_examples_as_pairs_get_a_format_suggestion(tmp_path):
    with pytest.raises(InvalidInputError, match="examples are files, or"):
        read_examples(EXPECTED, tmp_path)
