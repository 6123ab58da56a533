"""The queues that carry branches from the bus to their workers, and timers to the control function."""

from collections.abc import Mapping
from typing import Any

from aws_cdk import Duration
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from handrail.cdk.functions import ReleasedFunction
from handrail.cdk.nag import suppress_rules
from handrail.cdk.needs import CONTROL
from handrail.cdk.storage import build_allow_statement
from handrail.schedulers.aws.fan_out.admission import BATCH_EVENT, BRANCH_EVENT
from handrail.schedulers.aws.fan_out.branches import DEFAULT_WORKER
from handrail.schedulers.aws.fan_out.external_workers import RESULT_EVENT, get_source_prefix
from handrail.schedulers.aws.fan_out.queues import MAX_DELIVERIES

# The ratio of visibility timeout to function timeout that leaves Lambda time to retry a throttled batch.
VISIBILITY_FACTOR = 6
_CONSUMER_ACTIONS = ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"]


def restrict_to_own_events(scope: Construct) -> None:
    """Set the flag without which the CDK opens an encrypted queue to every account's EventBridge."""
    scope.node.set_context("@aws-cdk/aws-events:eventsTargetQueueSameAccount", True)


def create_encrypted_queue(scope: Construct, id: str, key: kms.IKey | None, **options: Any) -> sqs.Queue:
    return sqs.Queue(
        scope,
        id,
        encryption=sqs.QueueEncryption.KMS if key else sqs.QueueEncryption.SQS_MANAGED,
        encryption_master_key=key,
        enforce_ssl=True,
        retention_period=Duration.days(14),
        **options,
    )


class TimerQueue(Construct):
    """The queue whose delayed messages end deferrals. It also holds throttled starts and failed turns."""

    def __init__(self, scope: Construct, id: str, control_seconds: int, key: kms.IKey | None) -> None:
        super().__init__(scope, id)
        self.queue = create_encrypted_queue(
            self,
            "Queue",
            key,
            visibility_timeout=Duration.seconds(VISIBILITY_FACTOR * control_seconds),
        )
        suppress_rules(self, {"AwsSolutions-SQS3": "The sweeper ends a deferral whose message is lost"})

    def build_send_statements(self) -> list[iam.PolicyStatement]:
        statements = [build_allow_statement(["sqs:SendMessage"], [self.queue.queue_arn])]
        if key := self.queue.encryption_master_key:
            statements.append(build_allow_statement(["kms:Decrypt", "kms:GenerateDataKey"], [key.key_arn]))
        return statements

    def connect_consumer(self, control: ReleasedFunction) -> None:
        control.role.add_to_policy(build_allow_statement(_CONSUMER_ACTIONS, [self.queue.queue_arn]))
        control.consume("Timers-source", self.queue)


class BranchQueues(Construct):
    """A queue for each profile that runs branches, and one each for batches, results and dead letters."""

    def __init__(
        self,
        scope: Construct,
        id: str,
        bus: events.IEventBus,
        source: str,
        functions: Mapping[str, ReleasedFunction],
        key: kms.IKey | None,
    ) -> None:
        super().__init__(scope, id)
        restrict_to_own_events(self)
        self._key = key
        self.dead_letters = self._create_queue("DeadLetters", functions[CONTROL], None)
        results = self._create_queue("Results", functions[CONTROL], self.dead_letters)
        events.Rule(
            self,
            "Results-rule",
            event_bus=bus,
            event_pattern=events.EventPattern(
                source=events.Match.prefix(get_source_prefix(source)), detail_type=[RESULT_EVENT]
            ),
            targets=[targets.SqsQueue(results)],
        )
        # Each message is as much work as a whole delivery from another queue.
        batches = self._create_queue("Batches", functions[DEFAULT_WORKER], self.dead_letters, batch_size=1)
        events.Rule(
            self,
            "Batches-rule",
            event_bus=bus,
            event_pattern=events.EventPattern(source=[source], detail_type=[BATCH_EVENT]),
            targets=[targets.SqsQueue(batches)],
        )
        workers = [name for name, function in functions.items() if function.needs.queue]
        for name in workers:
            queue = self._create_queue(name, functions[name], self.dead_letters)
            # The default worker also takes the branches of profiles that only earlier releases had.
            others = [other for other in workers if other != name]
            worker_filter = (
                [name] if name != DEFAULT_WORKER else [{"anything-but": others}] if others else None
            )
            events.Rule(
                self,
                f"{name}-rule",
                event_bus=bus,
                event_pattern=events.EventPattern(
                    source=[source],
                    detail_type=[BRANCH_EVENT],
                    detail={"worker": worker_filter} if worker_filter else None,
                ),
                targets=[targets.SqsQueue(queue)],
            )

    def _create_queue(
        self, id: str, consumer: ReleasedFunction, dead_letters: sqs.Queue | None, batch_size: int = 10
    ) -> sqs.Queue:
        queue = create_encrypted_queue(
            self,
            id,
            self._key,
            visibility_timeout=Duration.seconds(VISIBILITY_FACTOR * consumer.needs.seconds),
            dead_letter_queue=sqs.DeadLetterQueue(queue=dead_letters, max_receive_count=MAX_DELIVERIES)
            if dead_letters
            else None,
        )
        consumer.role.add_to_policy(build_allow_statement(_CONSUMER_ACTIONS, [queue.queue_arn]))
        consumer.consume(f"{id}-source", queue, batch_size)
        return queue
