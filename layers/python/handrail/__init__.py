"""Typed, durable, bounded agent workflows that run on a laptop and on AWS."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from handrail.definition.budget import Budget as Budget
    from handrail.definition.documents import File as File
    from handrail.definition.exits import Fail as Fail
    from handrail.definition.exits import Finish as Finish
    from handrail.definition.exits import Pass as Pass
    from handrail.definition.flow import Chain as Chain
    from handrail.definition.limits import ConcurrencyLimit as ConcurrencyLimit
    from handrail.definition.limits import RateLimit as RateLimit
    from handrail.definition.resources import Secret as Secret
    from handrail.definition.resources import resource as resource
    from handrail.definition.steps import step as step
    from handrail.definition.workflow import Workflow as Workflow
    from handrail.engines.aws.client import connect as connect
    from handrail.engines.evaluation.runner import evaluate as evaluate
    from handrail.engines.handles import RunHandle as RunHandle
    from handrail.engines.local import LocalEngine as LocalEngine
    from handrail.engines.swarms import Swarms as Swarms
    from handrail.engines.views import Run as Run
    from handrail.errors import Failure as Failure
    from handrail.journal.records import Actor as Actor
    from handrail.patterns.agent.flow import Agent as Agent
    from handrail.patterns.agent.mcp_tools import McpServer as McpServer
    from handrail.patterns.agent.tools import tool as tool
    from handrail.patterns.approval.flow import Approval as Approval
    from handrail.patterns.approval.models import ApprovalExpiredError as ApprovalExpiredError
    from handrail.patterns.approval.models import ApprovalRejectedError as ApprovalRejectedError
    from handrail.patterns.approval.models import Escalation as Escalation
    from handrail.patterns.approval.models import Notice as Notice
    from handrail.patterns.conversation.flow import Conversation as Conversation
    from handrail.patterns.conversation.models import ChatMessage as ChatMessage
    from handrail.patterns.conversation.models import HumanAgent as HumanAgent
    from handrail.patterns.conversation.models import UserMessage as UserMessage
    from handrail.patterns.delegate.flow import Delegate as Delegate
    from handrail.patterns.durable_function.context import WorkflowContext as WorkflowContext
    from handrail.patterns.durable_function.decorator import workflow as workflow
    from handrail.patterns.intent_router.flow import IntentRouter as IntentRouter
    from handrail.patterns.loop.fix_agent import FixAgent as FixAgent
    from handrail.patterns.loop.flow import Loop as Loop
    from handrail.patterns.loop.models import FixRequest as FixRequest
    from handrail.patterns.loop.models import Violation as Violation
    from handrail.patterns.parallel.flow import Parallel as Parallel
    from handrail.patterns.parallel.models import Consensus as Consensus
    from handrail.patterns.parallel.models import Source as Source
    from handrail.patterns.refine.flow import Refine as Refine
    from handrail.patterns.router.flow import Router as Router
    from handrail.patterns.sleep.flow import Sleep as Sleep
    from handrail.patterns.state_machine.flow import StateMachine as StateMachine
    from handrail.patterns.swarm.flow import Swarm as Swarm
    from handrail.patterns.swarm.models import Gathered as Gathered
    from handrail.patterns.swarm.registry import SwarmAgent as SwarmAgent
    from handrail.patterns.wait_for.flow import WaitFor as WaitFor
    from handrail.patterns.wait_for.models import EventTimeoutError as EventTimeoutError
    from handrail.rules.table import DecisionTable as DecisionTable
    from handrail.runtime.context import Context as Context
    from handrail.serialization.sensitive import Sensitive as Sensitive

# Imported on first use, so that a handler or a command loads only the patterns that it uses.
_EXPORT_MODULES = {
    "Actor": "journal.records",
    "Agent": "patterns.agent.flow",
    "Approval": "patterns.approval.flow",
    "ApprovalExpiredError": "patterns.approval.models",
    "ApprovalRejectedError": "patterns.approval.models",
    "Budget": "definition.budget",
    "Chain": "definition.flow",
    "ChatMessage": "patterns.conversation.models",
    "ConcurrencyLimit": "definition.limits",
    "Consensus": "patterns.parallel.models",
    "Context": "runtime.context",
    "Conversation": "patterns.conversation.flow",
    "DecisionTable": "rules.table",
    "Delegate": "patterns.delegate.flow",
    "Escalation": "patterns.approval.models",
    "EventTimeoutError": "patterns.wait_for.models",
    "Fail": "definition.exits",
    "Failure": "errors",
    "File": "definition.documents",
    "Finish": "definition.exits",
    "FixAgent": "patterns.loop.fix_agent",
    "FixRequest": "patterns.loop.models",
    "Gathered": "patterns.swarm.models",
    "HumanAgent": "patterns.conversation.models",
    "IntentRouter": "patterns.intent_router.flow",
    "LocalEngine": "engines.local",
    "Loop": "patterns.loop.flow",
    "McpServer": "patterns.agent.mcp_tools",
    "Notice": "patterns.approval.models",
    "Parallel": "patterns.parallel.flow",
    "Pass": "definition.exits",
    "RateLimit": "definition.limits",
    "Refine": "patterns.refine.flow",
    "Router": "patterns.router.flow",
    "Run": "engines.views",
    "RunHandle": "engines.handles",
    "Secret": "definition.resources",
    "Sensitive": "serialization.sensitive",
    "Sleep": "patterns.sleep.flow",
    "Source": "patterns.parallel.models",
    "StateMachine": "patterns.state_machine.flow",
    "Swarm": "patterns.swarm.flow",
    "SwarmAgent": "patterns.swarm.registry",
    "Swarms": "engines.swarms",
    "UserMessage": "patterns.conversation.models",
    "Violation": "patterns.loop.models",
    "WaitFor": "patterns.wait_for.flow",
    "Workflow": "definition.workflow",
    "WorkflowContext": "patterns.durable_function.context",
    "connect": "engines.aws.client",
    "evaluate": "engines.evaluation.runner",
    "resource": "definition.resources",
    "step": "definition.steps",
    "tool": "patterns.agent.tools",
    "workflow": "patterns.durable_function.decorator",
}

if not TYPE_CHECKING:
    __all__ = sorted(_EXPORT_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module 'handrail' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"handrail.{_EXPORT_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
