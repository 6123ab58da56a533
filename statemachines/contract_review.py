"""Checks a contract's penalties and dates, has a model correct them, and escalates if it cannot."""

from functions.contract_review import check_contract, fix_contract
from handrail import Budget, Loop, Workflow

contract_review = Workflow(
    "contract_review",
    Loop(check_contract, fix_contract, max_iterations=3, on_exhausted="human"),
    budget=Budget(tokens=20_000),
)
