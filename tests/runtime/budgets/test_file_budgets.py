import struct
from io import BytesIO
from zipfile import ZipFile

import pytest
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from handrail import Agent, Budget, File, Workflow
from handrail.models.base import Model, Reply
from handrail.models.openai import OpenAIModel
from handrail.testing import tool_call
from tests.support.model_server import build_openai_reply

PDF = b"%PDF-1.7 /Type /Page"


class BillingModel(Model):
    name = "billing"

    def __init__(self, counted_tokens=None):
        self.counted_tokens, self.call_count = counted_tokens, 0

    def count_input_tokens(self, request):
        return self.counted_tokens

    def complete(self, request):
        self.call_count += 1
        calls = (tool_call("fetch"),) if request.tools else ()
        return Reply("read", calls, input_tokens=10, output_tokens=1)


def build_png(width, height):
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII5BI", 13, b"IHDR", width, height, 8, 2, 0, 0, 0, 0)


def build_pdf(page_count, text_length=100):
    def build_dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer, content, output = PdfWriter(), StreamObject(), BytesIO()
    content.set_data(b"BT /F1 9 Tf (" + b"a" * text_length + b") Tj ET")
    font = build_dictionary(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for _ in range(page_count):
        page = writer.add_blank_page(600, 800)
        page[NameObject("/Resources")] = build_dictionary(Font=build_dictionary(F1=font))
        page.replace_contents(content.flate_encode())
    writer.write(output)
    return output.getvalue()


def build_workbook(row_count):
    """Return a workbook whose rows all refer to one string of 1,000 characters."""
    rows = "".join(f'<row><c r="A{row + 1}" t="s"><v>0</v></c></row>' for row in range(row_count))
    with ZipFile(output := BytesIO(), "w") as archive:
        archive.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'a' * 1000}</t></si></sst>")
        archive.writestr("xl/worksheets/sheet1.xml", f"<worksheet><sheetData>{rows}</sheetData></worksheet>")
    return output.getvalue()


def read_file(engine, model, data=PDF, name="a.pdf", tokens=150_000, **options):
    agent = Agent("reader", prompt="Read.", input=File, model=model, **options)
    workflow = Workflow("reading", agent, budget=Budget(tokens=tokens) if tokens else None)
    return engine.run(workflow, engine.upload(workflow, data, name))


@pytest.mark.parametrize("name", ["a.pdf", "a.png", "a.docx"])
@pytest.mark.parametrize("tokens", [150_000, None])
def test_budget_uses_the_providers_count_of_a_file(engine, name, tokens):
    model = BillingModel(counted_tokens=600_000)
    run = read_file(engine, model, name=name, tokens=tokens)
    assert (run.error.type, model.call_count) == ("BudgetExceededError", 0)
    model.counted_tokens = 100_000
    assert read_file(engine, model, name=name, tokens=tokens).output == "read"


def test_budget_reserves_the_context_window_for_an_uncounted_document(local_engine):
    model = BillingModel()
    assert "context_window=" in read_file(local_engine, model).error.message
    assert read_file(local_engine, model, context_window=200_000).error.type == "BudgetExceededError"
    assert model.call_count == 0
    assert read_file(local_engine, model, context_window=128_000).output == "read"


def test_default_budget_bounds_an_uncounted_pdf_by_its_content(engine):
    model = BillingModel()
    for data in (build_pdf(page_count=70), build_pdf(page_count=3, text_length=200_000), PDF):
        assert read_file(engine, model, data, tokens=None).error.type == "BudgetExceededError"
    assert model.call_count == 0
    assert read_file(engine, model, build_pdf(page_count=40), tokens=None).output == "read"
    assert read_file(engine, model, PDF, tokens=None, context_window=128_000).output == "read"


def test_default_budget_counts_each_use_of_a_shared_string(local_engine):
    model = BillingModel()
    assert read_file(local_engine, model, build_workbook(10), "a.xlsx", tokens=None).output == "read"
    run = read_file(local_engine, model, build_workbook(600), "a.xlsx", tokens=None)
    assert (run.error.type, model.call_count) == ("BudgetExceededError", 1)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        (
            "a.xlsx",
            {
                "xl/sharedStrings.xml": f"<sst><si><t>{'a' * 1000}</t></si></sst>",
                "xl/worksheets/sheet1.xml": '<row><c t="s"><v>0</v></c></row>' * 600,
            },
        ),
        ("a.docx", {"word/document.xml": '<w:altChunk r:id="a"/>', "word/chunk.mht": "a " * 600_000}),
    ],
    ids=["cells without addresses", "imported content"],
)
def test_default_budget_bounds_office_files_from_other_writers(local_engine, name, parts):
    with ZipFile(output := BytesIO(), "w") as archive:
        for path, content in parts.items():
            archive.writestr(path, content)
    model = BillingModel()

    run = read_file(local_engine, model, output.getvalue(), name, tokens=None)

    assert (run.error.type, model.call_count) == ("BudgetExceededError", 0)


def test_budget_knows_listed_context_windows(local_engine, server):
    server.replies = [build_openai_reply("read")]
    assert "128,000" in read_file(local_engine, "openai:gpt-4o", tokens=100_000).error.message
    assert read_file(local_engine, "openai:gpt-4o").output == "read"


def test_budget_bounds_an_image_by_its_dimensions(local_engine):
    model = BillingModel()
    assert read_file(local_engine, model, build_png(4000, 3000), "a.png").output == "read"
    for data in (build_png(8000, 8000), b"no header"):
        assert read_file(local_engine, model, data, "a.png").error.type == "BudgetExceededError"


def test_budget_bounds_a_file_in_a_tool_result(local_engine):
    def fetch() -> File:
        return File.create(PDF, "a.pdf")

    model = BillingModel()
    agent = Agent("reader", prompt="Read.", tools=[fetch], model=model, budget=Budget(tokens=150_000))
    assert local_engine.run(Workflow("reading", agent)).error.type == "BudgetExceededError"
    assert model.call_count == 1


def test_openai_model_counts_files(local_engine, server):
    model = OpenAIModel("gpt-4.1", counts_tokens=True)
    server.replies = [{"input_tokens": 900}, build_openai_reply("read"), {"input_tokens": 150_000}]
    assert read_file(local_engine, model).output == "read"
    assert read_file(local_engine, model).error.type == "BudgetExceededError"
    assert server.paths[0] == "/v1/responses/input_tokens"
    assert [part["type"] for part in server.bodies[0]["input"][0]["content"]] == ["input_file"]


def test_tool_file_that_the_provider_rejects_becomes_a_note(local_engine, server):
    def fetch() -> File:
        return File.create(b"PK\0", "a.zip")

    server.replies = [build_openai_reply(calls=[("fetch", "{}")]), build_openai_reply("done")]
    agent = Agent("reader", prompt="Read.", tools=[fetch], model="openai:local", budget=Budget(tokens=9_000))
    assert local_engine.run(Workflow("reading", agent)).output == "done"
    assert "cannot read application/zip" in server.bodies[1]["messages"][-1]["content"]
