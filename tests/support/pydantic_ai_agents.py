"""A Pydantic AI agent with a scripted model, and a workflow that runs it."""

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from handrail import Workflow
from handrail.integrations.pydantic_ai import HandrailDurability


def build_agent(calls, before_answer=lambda: None, name="clerk"):
    async def respond(messages, info):
        prompt, usage = messages[0].parts[0].content, RequestUsage(input_tokens=30, output_tokens=5)
        if len(messages) == 1:
            calls.append(f"model {prompt}")
            return ModelResponse([ToolCallPart("refund", {"order": prompt})], usage=usage)
        before_answer()
        calls.append(f"answer {prompt}")
        return ModelResponse([TextPart(messages[-1].parts[0].content)], usage=usage)

    def refund(order: str) -> str:
        calls.append(f"refund {order}")
        return f"refunded {order}"

    return Agent(FunctionModel(respond), name=name, tools=[refund], capabilities=[HandrailDurability()])


def build_workflow(agent, **options):
    async def support(message: str) -> str:
        return (await agent.run(message)).output

    return Workflow("support", support, **options)
