from datetime import timedelta
from decimal import Decimal

from handrail import Actor
from handrail.testing import skip_time
from statemachines.procurement import procurement
from tests.support.actors import CLERK, get_only_task

LINES = [{"sku": "A", "quantity": 10, "target_price": "2"}, {"sku": "B", "quantity": 1, "target_price": "9"}]


def test_procurement_negotiates_each_line_and_pays_once(engine):
    run = engine.run(procurement, {"lines": LINES, "suppliers": ["acme", "globex"]}, actor=CLERK)
    first_round = {"acme-A": "3", "globex-A": "4", "acme-B": "9", "globex-B": "8"}
    for key, price in [*first_round.items(), ("globex-A", "2.5")]:
        assert engine.send(run.id, "reply", {"unit_price": price}, at=key).status == "waiting"
    skip_time(timedelta(days=2, seconds=1))  # acme does not reply in the second round
    engine.sweep()
    receipt = engine.approve(get_only_task(engine, run).id, actor=Actor("buyer-1", ("buyer",))).output
    assert [(offer.sku, offer.supplier) for offer in receipt.offers] == [("A", "globex"), ("B", "globex")]
    assert receipt.total == Decimal(33)
    steps = [record.node.rpartition("/")[2] for record in engine.journal(run.id) if record.kind == "step"]
    assert (steps.count("request_quote"), steps.count("pay")) == (6, 1)
