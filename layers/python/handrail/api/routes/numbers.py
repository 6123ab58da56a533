"""The route that reads a number from a form's field, with the parser of uploaded files."""

from typing import Literal

from pydantic import Field

from handrail.api.calls import Call
from handrail.api.responses import ResponseModel
from handrail.api.routing import RequestModel, RouteGroup
from handrail.errors import InvalidInputError

routes = RouteGroup("forms")


class NumberText(RequestModel):
    text: str = Field(max_length=1000, description='As a person typed it, such as "€12,000"')
    decimal_mark: Literal[".", ","] = Field(".", description="That of the person's locale")


class ParsedNumber(ResponseModel):
    value: str = Field(description="A JSON number, as a string so that it loses no digits")


# Public, since a callback page has no sign-in. It reads and writes no data.
@routes.add("POST /numbers/parse", "parse_number", public=True)
def parse_number(call: Call, body: NumberText) -> ParsedNumber:
    """Read a number that has digit groups, a currency or a percent sign. An ambiguous one is refused."""
    from handrail.formats.scalars import parse_typed_number  # keeps cold starts short

    try:
        return ParsedNumber(value=f"{parse_typed_number(body.text, body.decimal_mark):f}")
    except ValueError as error:
        raise InvalidInputError(str(error)) from None
