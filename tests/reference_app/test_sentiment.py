import json

from handrail.testing.models import ScriptedModel, use_model
from statemachines.sentiment import sentiment
from tests.support import PROJECT_ROOT

SURVEY = json.loads((PROJECT_ROOT / "statemachines/inputs/sentiment.json").read_text())


def read(request):
    return {"label": "negative" if "cracked" in request.text else "positive", "theme": "the lid"}


def test_sentiment_processes_each_region_and_reports_an_unassigned_one(engine):
    survey = {**SURVEY, "reviews": [*SURVEY["reviews"], {"region": "Antarctica", "text": "It froze."}]}

    with use_model(ScriptedModel(read)) as model:
        report = engine.run(sentiment, survey).output

    labels = {region: mood.label for region, mood in report.regions.items()}
    assert labels == {"amer": "positive", "emea": "positive", "apac": "negative"}
    assert (report.status, report.score, list(report.missing)) == ("partial", 0.33, ["antarctica"])
    assert not any("froze" in request.text for request in model.requests)
