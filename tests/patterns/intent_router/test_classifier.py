import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from handrail.definition.discovery import find_workflow
from handrail.engines.intent_evaluation import evaluate
from handrail.models.embedders import resolve_embedder
from handrail.patterns.intent_router import classifier
from handrail.patterns.intent_router.examples import read_examples
from handrail.patterns.intent_router.tiers import Tiers
from tests.support import PROJECT_ROOT
from tests.support.cli import invoke
from tests.support.intents import EXAMPLES, get_last_decision, route_text

OFF_TOPIC = (Path(__file__).parent / "off_topic.txt").read_text("utf-8").splitlines()
SUPPORT = PROJECT_ROOT / "statemachines/support_examples.yaml"


def define(directory, **options):
    """A workflow in a file of its own, since fits are kept beside that file."""
    file = directory / f"desk_{len(list(directory.glob('*.py')))}.py"
    options = {"examples": EXAMPLES, **options}
    file.write_text(
        "from handrail import IntentRouter, Workflow\n"
        "from tests.support.intents import build_route_step\n"
        "routes = {label: build_route_step(label) for label in ('billing', 'delivery', 'other')}\n"
        f"router = IntentRouter('topic', routes=routes, default='other', **{options})\n"
        "desk = Workflow('desk', router, input=str)\n"
    )
    return f"{file}:desk"


def test_classifier_answers_before_the_model(engine, local_model, tmp_path):
    workflow = find_workflow(define(tmp_path, embedder="local", model="bedrock:never-called", threshold=0.6))
    run = engine.run(workflow, "my card got charged twice")
    info = get_last_decision(engine, run)
    assert (run.output, info["tier"]) == ("billing", "classifier")
    assert 0.6 <= info["confidence"] < 1
    assert route_text(engine, workflow, "my card got charged twice") == ("billing", "cache")


def test_classifier_passes_on_off_topic_text(local_model, tmp_path):
    tiers = Tiers(examples=read_examples(SUPPORT, tmp_path), embedder=resolve_embedder("local", tmp_path))
    assert [text for text in OFF_TOPIC if tiers.decide(text).label] == []
    assert tiers.decide("can you reset my password").label == "account_access"


def test_classifier_cache_is_reused_until_stale_or_corrupt(embedding_server, tmp_path):
    def count_embedded(examples):
        embedding_server.requests.clear()
        embedder, fitted = resolve_embedder("openai:small", tmp_path), tmp_path / "fit.npz"
        tiers = Tiers(examples=read_examples(examples, tmp_path), embedder=embedder, fitted=fitted)
        assert tiers.decide("my parcel is late").guess == "delivery"
        return sum(len(body["input"]) for _, body in embedding_server.requests)

    more = [EXAMPLES, {"billing": ["one more"]}]
    assert [
        count_embedded(EXAMPLES),
        count_embedded(EXAMPLES),
        count_embedded(more),
        count_embedded(more),
    ] == [11, 1, 12, 1]
    (tmp_path / "fit.npz").write_bytes((tmp_path / "fit.npz").read_bytes()[:500])
    assert count_embedded(more) == 12


def test_classifier_calls_a_remote_embedder_once_and_tolerates_failure(
    local_engine, embedding_server, tmp_path
):
    options = {"embedder": "openai:small", "threshold": 0.3, "keywords": {"billing": ["refund"]}}
    first, second = (find_workflow(define(tmp_path, **options)) for _ in range(2))
    assert route_text(local_engine, first, "where is my parcel now") == ("delivery", "classifier")
    embedding_server.status = 401
    assert route_text(local_engine, second, "where is my parcel now") == ("delivery", "cache")
    runs = [local_engine.run(first, "a refund") for _ in range(4)]
    assert {run.output for run in runs} == {"billing"}
    assert [get_last_decision(local_engine, run)["skipped"]["classifier"] for run in runs[2:]] == [
        "EmbedderError",
        "failing",
    ]


def test_fitted_classifier_works_offline_and_read_only(local_model, tmp_path):
    workflow = define(tmp_path, embedder="local", threshold=0.6)
    fitted, model = map(Path, invoke("intents", "fit", workflow, "--json").json["files"])
    assert sorted(file.name for file in model.iterdir()) == ["model_quantized.onnx", "tokenizer.json"]
    written = fitted.stat().st_mtime_ns
    script = (
        "import sys; sys.modules['huggingface_hub'] = None\n"
        "from handrail.definition.discovery import find_workflow\n"
        f"print(find_workflow({workflow!r}).flow.classify('my card got charged twice').label)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=SUPPORT.parents[1]) == b"billing\n"
    assert fitted.stat().st_mtime_ns == written


def test_classifier_keeps_hard_examples_and_stays_calibrated(monkeypatch):
    monkeypatch.setattr(classifier, "_KEPT_BY_ROUND", (150, 250, 350))
    random = np.random.default_rng(0)
    labels = random.choice(6, 2000, p=[0.4, 0.3, 0.1, 0.1, 0.09, 0.01])
    vectors = np.eye(24)[labels] + random.normal(0, 0.3, (2000, 24))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    fit = classifier.Classifier.fit(["x"] * 1000, labels[:1000], vectors[:1000])
    confidences, rankings, _ = zip(*(fit.predict("x", vector) for vector in vectors[1000:]), strict=True)
    accuracy = (np.array(rankings)[:, 0] == labels[1000:]).mean()
    assert len(fit.kept) == 350
    assert accuracy > 0.92
    assert np.mean(confidences) == pytest.approx(accuracy, abs=0.06)


def test_classifier_meets_its_banking77_ten_shot_accuracy(local_model, public_data):
    directory = public_data / "banking77"
    tiers = Tiers(
        examples=read_examples("train_10shot.csv", directory), embedder=resolve_embedder("local", directory)
    )
    result = evaluate(tiers, read_examples("test.csv", directory))
    assert result.accuracy >= 0.86
    assert result.coverage >= 0.70
    assert result.precision >= 0.96
    assert not any(tiers.decide(text).label for text in OFF_TOPIC)
