"""Moves messages from moto's queues to their handlers, as Lambda's event source mappings do."""

import json
import threading
import time
from collections.abc import Callable
from typing import Any

from handrail import clock
from handrail.aws_clients import get_client
from handrail.cdk.queues import VISIBILITY_FACTOR
from handrail.runtime.timeouts import spawn
from handrail.testing.aws_lambda import Call, LambdaService

Message = dict[str, Any]

_MAX_CONCURRENT_BATCHES = 8


class Pump:
    """Polls the queues. `tamper` maps a received batch to the messages to deliver; the rest are deleted.

    It does not receive timers.
    """

    def __init__(self, lambdas: LambdaService) -> None:
        self.lambdas = lambdas
        self.tamper: Callable[[list[Message]], list[Message]] = lambda batch: batch
        self.in_flight: list[list[Message]] = []
        self._invisible: list[tuple[float, dict[str, str]]] = []  # visibility deadline, receipt
        self._arrival_times: list[float] = []  # of delayed messages, by moto's clock
        self._may_have_messages = threading.Event()  # set when a queue may be non-empty
        self._lock = threading.Lock()
        lambdas.after.insert(0, self._observe_call)

    def deliver_pending(self) -> bool:
        """Deliver one batch from each queue, and return whether more messages may be pending."""
        with self._lock:
            for entry in [entry for entry in self._invisible if entry[0] <= clock.now()]:
                self._invisible.remove(entry)
                get_client("sqs").change_message_visibility(**entry[1], VisibilityTimeout=0)
            for arrival_time in [each for each in self._arrival_times if each <= time.time()]:
                self._arrival_times.remove(arrival_time)
                self._may_have_messages.set()
            if self._may_have_messages.is_set() and len(self.in_flight) < _MAX_CONCURRENT_BATCHES:
                self._may_have_messages.clear()
                # The dead-letter queue was created first. Poll it last, since a receive moves messages to it.
                for url, (function, batch_size) in reversed(list(self.lambdas.deployment.consumers.items())):
                    self._receive(url, function, batch_size)
            return self._may_have_messages.is_set()

    def has_message_for(self, run_id: str) -> bool:
        markers = json.dumps(f"{run_id}/")[:-1], f'"run": {json.dumps(run_id)}'  # of a branch and a timer
        bodies = (message["Body"] for batch in list(self.in_flight) for message in batch)
        return any(marker in body for body in bodies for marker in markers)

    def _observe_call(self, call: Call) -> None:
        if delay := call.operation == "SendMessage" and call.parameters.get("DelaySeconds"):
            self._arrival_times.append(time.time() + delay + 0.01)
        elif call.operation in ("PutEvents", "SendMessage", "SendMessageBatch", "ChangeMessageVisibility"):
            self._may_have_messages.set()

    def _receive(self, url: str, function: str, batch_size: int) -> None:
        reply = get_client("sqs").receive_message(
            QueueUrl=url, MaxNumberOfMessages=batch_size, MessageSystemAttributeNames=["All"]
        )
        if batch := reply.get("Messages"):
            self._may_have_messages.set()
            self.in_flight.append(batch)
            spawn(lambda: self._deliver(url, function, batch))

    def _deliver(self, url: str, function: str, batch: list[Message]) -> None:
        try:
            source = f"arn:aws:sqs:{get_client('sqs').meta.region_name}:{':'.join(url.split('/')[-2:])}"
            timer_queue = self.lambdas.deployment.functions[function].environment.get("HANDRAIL_TIMER_QUEUE")
            records = [
                {
                    "messageId": message["MessageId"],
                    "receiptHandle": message["ReceiptHandle"],
                    "body": message["Body"],
                    "attributes": message.get("Attributes", {}),
                    "eventSource": "aws:sqs",
                    "eventSourceARN": source,
                }
                for message in (batch if url == timer_queue else self.tamper(batch))
            ]
            result, crashed = self.lambdas.invoke(function, {"Records": records}) if records else ({}, False)
            failed_ids = (
                [] if crashed else [item["itemIdentifier"] for item in result.get("batchItemFailures", [])]
            )
            for message in batch:
                if self.lambdas.closing:
                    return
                receipt = {"QueueUrl": url, "ReceiptHandle": message["ReceiptHandle"]}
                if crashed:
                    seconds = self.lambdas.deployment.functions[function].seconds
                    self._invisible.append((clock.now() + VISIBILITY_FACTOR * seconds, receipt))
                elif message["MessageId"] in failed_ids:
                    # Redeliver immediately, where AWS would wait out the visibility timeout.
                    get_client("sqs").change_message_visibility(**receipt, VisibilityTimeout=0)
                else:
                    get_client("sqs").delete_message(**receipt)
        finally:
            self.in_flight.remove(batch)
