from functions.claims import (
    PaymentDeclinedError,
    check_edit,
    check_loss,
    find_policy,
    is_large,
    pay,
    read_evidence,
    reserve,
    tell_declined,
    tell_not_covered,
    tell_paid,
    tell_rejected,
)
from handrail import Approval, Budget, Chain, Fail, Finish, FixAgent, Loop, Pass, Router, Workflow

claims = Workflow(
    "claims",
    Chain(
        find_policy.into("policy"),
        Router("claims_routes.yaml", routes={"assess": Pass, "not_covered": Chain(tell_not_covered, Finish)}),
        Chain(read_evidence, Loop(check_loss, FixAgent(), on_exhausted="human")).into("loss"),
        Approval(
            "sign_off",
            roles=["adjuster"],
            when=is_large,
            editable=["loss"],
            validate=check_edit,
            on_reject=tell_rejected,
        ),
        reserve.into("reserve_id"),
        pay.on_error(PaymentDeclinedError, Chain(tell_declined, Fail)),
        tell_paid,
    ),
    budget=Budget(tokens=500_000),
    search_fields=["policy_number"],
)
