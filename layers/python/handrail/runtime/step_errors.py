"""Creates the errors of steps that timed out or were interrupted, and decides which errors are retried."""

from handrail.errors import (
    BudgetExceededError,
    ContractError,
    LimitExceededError,
    NeedsHumanError,
    StepInterruptedError,
    StepTimeoutError,
    WorkflowTimeoutError,
)
from handrail.runtime.frame import Frame
from handrail.runtime.plan import Fork, StepNode

_NEVER_RETRIED = (
    BudgetExceededError,
    ContractError,
    LimitExceededError,
    NeedsHumanError,
    WorkflowTimeoutError,
)


def is_repeated_on_failure(frame: Frame) -> bool:
    """Return whether a fork above this lane may repeat the lane's work if it fails."""
    lane = frame.lane
    while parent := lane.parent:
        node = frame.plan.nodes.get(parent.cursor.node or "")
        if isinstance(node, Fork) and node.repeats_failed_branches:
            return True
        lane = parent
    return False


def is_retry_allowed(node: StepNode, frame: Frame, error: BaseException) -> bool:
    policy = node.policy
    is_retryable = isinstance(error, policy.retry_on) and not isinstance(error, _NEVER_RETRIED)
    return is_retryable and frame.lane.cursor.attempts < policy.retries and policy.retry_if(frame)


def create_step_timeout(frame: Frame) -> StepTimeoutError:
    assert isinstance(frame.node, StepNode)
    limit = frame.node.policy.timeout
    message = f"no result within its timeout of {limit:g} s"
    return StepTimeoutError(message, timeout=limit, idempotency_key=frame.idempotency_key)


def create_workflow_timeout(frame: Frame) -> WorkflowTimeoutError:
    return WorkflowTimeoutError(
        f"the workflow exceeded its timeout of {frame.plan.timeout:g} s of working time"
    )


def create_still_running_error(node: StepNode, idempotency_key: str) -> StepInterruptedError:
    return StepInterruptedError(
        f'an attempt at step "{node.name}" did not end after its timeout, and may still take effect. '
        "Find out whether it did, then supply its result, retry it once it has ended, or fail the run.",
        cause="still_running",
        idempotency_key=idempotency_key,
    )


def create_late_result_error(node: StepNode, occasion: str = "after its timeout") -> StepInterruptedError:
    return StepInterruptedError(
        f'step "{node.name}" returned {occasion}, so it took effect and a retry would repeat it. '
        'Supply its result, which is in details["late_result"], retry it, or fail the run.',
        cause="late_result",
    )


def is_step_error(error: BaseException) -> bool:
    """Return whether `error` fails the step. CancelledError is matched by name: asyncio is slow to import."""
    return isinstance(error, Exception | SystemExit | BaseExceptionGroup) or (
        type(error).__name__ == "CancelledError"
    )


def create_interrupted_error(node: StepNode, cause: str, **details: str) -> StepInterruptedError:
    return StepInterruptedError(
        f'step "{node.name}" must run at most once, and {cause} before it finished. '
        "Find out whether it took effect, then supply its result, retry it, or fail the run.",
        **details,
    )
