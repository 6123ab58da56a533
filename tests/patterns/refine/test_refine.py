import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from handrail import Actor, Agent, Approval, Budget, Chain, Context, Refine, Sensitive, Workflow
from handrail.engines.views import serialize_record
from handrail.errors import DefinitionError, NotAllowedError
from handrail.patterns.refine import Check, Draft, Refined, Round
from handrail.testing import skip_time
from handrail.testing.models import ScriptedModel

REVIEWER = Actor("reader", roles=("reviewer",))
ESSAY = "Tides follow the moon. They rise twice a day, and they are highest when sun and moon pull in line. "
TOPICS = ["Apples grow.", "Boats float.", "Clocks tick.", "Dogs bark.", "Eels swim.", "Frogs hop."]


def build_writer(*drafts, seen=None):
    def write(round: Round[str]) -> Draft:
        if seen is not None:
            seen.append(round)
        draft = drafts[round.number - 1]
        return Draft(text=draft) if isinstance(draft, str) else draft

    return write


def run_refinement(engine, *rounds, **options):
    return engine.run(Workflow("paper", Refine(*rounds, **options)), "tides")


def get_stop_reason(run):
    return run.output.stopped, run.output.rounds, run.output.needs_review


def test_refine_converges_and_records_each_diff(engine):
    run = run_refinement(engine, build_writer("Tides exist.", ESSAY + "So.", ESSAY + "Yes."))
    assert get_stop_reason(run) == ("converged", 3, False)
    assert run.output.draft.text.endswith("Yes.")
    assert run.output.changes[2].diff.splitlines()[-2:] == ["-So.", "+Yes."]
    assert {"iterations": 3, "stopped": "converged"} in [record.info for record in engine.journal(run.id)]


def test_refine_rounds_use_their_own_flows_and_pass_typed_state(engine):
    class Paper(Draft):
        sections: list[str]

    def search(round: Round[str, Paper]) -> list[str]:
        return round.draft.open_questions if round.draft else [round.request]

    def write_outline(round: Round[str, Paper]) -> Paper:
        return Paper(text=ESSAY, sections=round.material, open_questions=["why twice?"])

    def write(round: Round[str, Paper]) -> Paper:
        return Paper(text=ESSAY, sections=round.draft.sections + round.material)

    def publish(result: Refined[Paper]) -> list[str]:
        return [*result.draft.sections, str(result.rounds)]

    flow = Workflow("paper", Chain(Refine(write_outline, write, write, gather=search), publish))
    assert engine.run(flow, "tides").output == ["tides", "why twice?", "3"]


def test_refine_counts_only_verified_confidence(engine):
    def check(draft: Draft) -> Check:
        return Check(verified="Clocks" in draft.text, facts=[draft.text[:5]], objections=["no clocks"])

    seen = []
    write = build_writer(*(Draft(text=text, confidence=1) for text in TOPICS), seen=seen)
    assert get_stop_reason(run_refinement(engine, write, check=check, facts=["given"])) == (
        "verified",
        3,
        False,
    )
    assert (seen[2].facts, seen[2].objections) == (["given", "Apple", "Boats"], ["no clocks"])
    assert run_refinement(engine, write, max_rounds=2).output.stopped == "max_rounds"


def test_refine_flags_a_converged_draft_that_fails_the_checker(local_engine):
    def is_incomplete(round: Round[str]) -> bool:
        return round.draft.text != ESSAY

    assert get_stop_reason(run_refinement(local_engine, build_writer(ESSAY, ESSAY), check=is_incomplete)) == (
        "converged",
        2,
        True,
    )


def build_agent(model):
    return Agent("write", prompt="Write on {request}.", input=Round[str], output=Draft, model=model)


def test_refine_adds_facts_missing_from_the_prompt(local_engine):
    model = ScriptedModel(lambda request: {"text": ESSAY})
    run_refinement(local_engine, build_agent(model), facts=["The moon is {near}."])
    assert ["The moon is {near}." in request.text for request in model.requests] == [True, True]


def test_refine_returns_the_best_version_when_out_of_tokens(engine):
    def mark(draft: Draft) -> Check:
        return Check(verified=False, score=draft.text.startswith("Boats"))

    model = ScriptedModel(*({"text": text * 450} for text in TOPICS))
    run = run_refinement(engine, build_agent(model), check=mark)
    assert get_stop_reason(run) == ("budget", 3, True)
    assert run.output.draft.text.startswith("Boats")
    used = [record.info["usage"] for record in engine.journal(run.id) if "usage" in record.info]
    assert sum(call["input_tokens"] + call["output_tokens"] for call in used) <= 5_000


def test_refine_fails_without_a_version_until_the_budget_is_raised(local_engine):
    write = build_agent(ScriptedModel(lambda request: {"text": ESSAY}))
    run = run_refinement(local_engine, write, budget=Budget(tokens=5))
    assert run.error.type == "BudgetExceededError"
    assert local_engine.resume(run.id).status == "failed"
    local_engine.workflows["paper"] = Workflow("paper", Refine(write))
    assert get_stop_reason(local_engine.resume(run.id)) == ("converged", 2, False)


def test_refine_stops_at_the_deadline(engine):
    finished = threading.Event()

    def block_second_round(round: Round[str]) -> Draft:
        if round.number == 2:
            finished.wait(30)
        return Draft(text=ESSAY)

    run = run_refinement(engine, block_second_round, budget=Budget(seconds=1))
    finished.set()
    assert get_stop_reason(run) == ("deadline", 1, True)


def test_refine_pauses_from_round_four_and_forwards_feedback(engine):
    seen = []
    run = run_refinement(engine, build_writer(*TOPICS, seen=seen))
    [task] = engine.tasks(run_id=run.id)
    assert (run.status, len(seen)) == ("waiting", 4)
    assert "+Dogs bark." in task.data["change"]["diff"]
    with pytest.raises(NotAllowedError):
        engine.approve(task.id, actor=Actor("passer-by"))
    skip_time(3600)  # time spent waiting is not counted
    engine.reject(task.id, "More fish.", actor=REVIEWER)
    assert seen[4].feedback == ["More fish."]
    [task] = engine.tasks(run_id=run.id)
    run = engine.approve(task.id, edits={"draft": {"text": "Eels swim far."}}, actor=REVIEWER)
    assert (*get_stop_reason(run), run.output.draft.text) == ("accepted", 5, False, "Eels swim far.")


def test_refine_pauses_on_uncertain_claims_and_timeout_is_not_approval(engine):
    drafts = (Draft(text=ESSAY, uncertain_claims=list("abcdef"[:count])) for count in (5, 6))
    run = run_refinement(engine, build_writer(*drafts), review=Approval("edit", roles=["editor"], timeout=60))
    assert engine.tasks(run_id=run.id)[0].data["why"] == "the draft has 6 uncertain claims"
    skip_time(61)
    engine.sweep()
    assert get_stop_reason(engine.get(run.id)) == ("review_expired", 2, True)


def test_refine_pauses_can_be_disabled(local_engine):
    run = run_refinement(
        local_engine, build_writer(*TOPICS), review_from=None, max_uncertain=None, max_rounds=6
    )
    assert get_stop_reason(run) == ("max_rounds", 6, True)


def test_refine_compares_by_embedding(local_engine, monkeypatch):
    class AllAlike(BaseHTTPRequestHandler):
        def do_POST(self):
            texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            vectors = [{"index": n, "embedding": [1.0, 0.1 * n]} for n in range(len(texts))]
            self.wfile.write(json.dumps({"data": vectors}).encode())

    with HTTPServer(("127.0.0.1", 0), AllAlike) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        run = run_refinement(local_engine, build_writer(*TOPICS), embedder="openai:all-alike")
    assert get_stop_reason(run) == ("converged", 2, False)


def test_refine_masks_private_text_in_diffs(local_engine):
    class Diagnosis(Draft):
        text: Sensitive[str]

    def write(round: Round[str]) -> Diagnosis:
        return Diagnosis(text="measles")

    run = run_refinement(local_engine, write)
    assert run.output.draft.text == "measles"
    for record in local_engine.journal(run.id):
        assert "measles" not in repr(serialize_record(local_engine.store, record, data=True))


def test_refine_round_has_its_own_idempotency_key(local_engine):
    def write(round: Round[str], ctx: Context) -> Draft:
        return Draft(text=ctx.idempotency_key)

    run = run_refinement(local_engine, write, max_rounds=3)
    assert all(change.similarity < 0.5 for change in run.output.changes)


def test_refine_reports_definition_errors():
    def return_text(round: Round[str]) -> str: ...

    with pytest.raises(DefinitionError) as caught:
        Workflow(
            "paper",
            Refine(return_text, check=return_text, gather=return_text, similarity=92, embedder="word2vec"),
        )
    for part in ("needs a Draft", "Check | bool", "list[str]", "between 0 and 1", "word2vec"):
        assert part in str(caught.value)


def test_long_drafts_are_compared_without_the_embedder(engine):
    drafts = [topic * 300 for topic in TOPICS]

    # No such model exists, so the run would fail if it loaded the embedder.
    run = run_refinement(engine, build_writer(*drafts), embedder="local:./missing-model", max_rounds=3)

    assert get_stop_reason(run) == ("max_rounds", 3, True)
