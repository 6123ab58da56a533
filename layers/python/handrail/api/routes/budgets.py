"""The route for a run's own budgets."""

from handrail.api import responses
from handrail.api.calls import Call
from handrail.api.routing import RouteGroup
from handrail.engines.budget_usage import BudgetUsage, measure_budgets

routes = RouteGroup("runs")


@routes.add("GET /runs/<run_id>/budgets", "list_budgets")
def list_budgets(call: Call, run_id: str) -> responses.Items[BudgetUsage]:
    """List the run's budgets, with the dollars, tokens, calls and seconds that its records have used."""
    root = call.load_run(run_id, "read")
    budgets = call.engine.describe(root.workflow, root).get("budgets", [])
    return responses.Items(items=measure_budgets(call.engine, run_id, budgets))
