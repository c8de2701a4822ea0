"""Agent frameworks, unchanged but for the base URL: each calls a tool, and then gives a typed answer.

Nothing forces the call, so it takes a model that knows when to make one. AGENT_MODEL names another.
"""

import asyncio
import json
import os

# Read when the frameworks load. They would send traces, and fetch a price list.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}

import pydantic
import pytest
from serving import Server

MODEL = os.environ.get("AGENT_MODEL", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
QUESTION = "What is the temperature in Oslo?"
ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}


class Weather(pydantic.BaseModel):
    city: str
    celsius: int


ANSWER = Weather(city="Oslo", celsius=17)


@pytest.fixture(scope="module")
def server():
    with Server(MODEL, "--max-total-tokens", 2560, "--quantize", "int8") as running:
        yield running


@pytest.fixture(scope="module")
def loop():
    """The frameworks keep their connections from one run to the next."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def tool(server, route, monkeypatch):
    """Points the clients at the server. Afterwards, checks that they called the tool and used the route."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "unused")
    cities, logged = [], len(server.log)

    def get_temperature(city: str) -> str:
        """Gives the temperature in a city."""
        cities.append(city)
        return "17 degrees Celsius"

    yield get_temperature
    assert cities and set(cities) == {"Oslo"}
    assert ROUTES[route] in server.log[logged:]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["responses"])
def test_openai_agents(loop, tool, stream):
    from agents import Agent, ModelSettings, Runner, function_tool

    settings = ModelSettings(temperature=0)
    agent = Agent(name="Weather", tools=[function_tool(tool)], output_type=Weather, model_settings=settings)

    async def run():
        if not stream:
            return await Runner.run(agent, QUESTION)
        result = Runner.run_streamed(agent, QUESTION, auto_previous_response_id=True)
        assert [event async for event in result.stream_events()]
        return result

    assert loop.run(run()).final_output == ANSWER


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_pydantic_ai(loop, tool, route, stream):
    from pydantic_ai import Agent

    provider = {"chat": "openai-chat", "responses": "openai", "messages": "anthropic"}[route]
    agent = Agent(f"{provider}:any", tools=[tool], output_type=Weather, model_settings={"temperature": 0})

    async def run():
        if not stream:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()

    assert loop.run(run()) == ANSWER


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_langchain(tool, route, stream):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    options = {"use_responses_api": True} if route == "responses" else {}
    name = "anthropic:any" if route == "messages" else "openai:any"
    agent = create_agent(
        init_chat_model(name, temperature=0, streaming=stream, **options), [tool], response_format=Weather
    )
    assert agent.invoke({"messages": [QUESTION]}, {"recursion_limit": 8})["structured_response"] == ANSWER


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_litellm(tool, route, stream):
    import litellm

    model = {"chat": "openai/any", "responses": "openai/responses/any", "messages": "anthropic/any"}[route]
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": tool.__name__, "description": tool.__doc__, "parameters": schema}
    messages = [{"role": "user", "content": QUESTION}]

    def complete(**fields):
        reply = litellm.completion(model, messages, temperature=0, stream=stream, **fields)
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    messages.append(asked := complete(tools=[{"type": "function", "function": function}]))
    for call in asked.tool_calls:
        messages.append(
            {"role": "tool", "tool_call_id": call.id, "content": tool(**json.loads(call.function.arguments))}
        )
    assert Weather.model_validate_json(complete(response_format=Weather).content) == ANSWER


@pytest.mark.parametrize("route", ["chat", "responses"])
def test_dspy(server, tool, route):
    """Its own loop, ReAct, asks only for any JSON object, and takes a larger model."""
    import dspy

    class Report(dspy.Signature):
        text: str = dspy.InputField()
        weather: Weather = dspy.OutputField()

    model = dspy.LM("openai/any", model_type=route, api_base=f"{server.url}/v1", temperature=0, cache=False)
    with dspy.context(lm=model):
        assert dspy.Predict(Report)(text=f"Oslo has {tool('Oslo')}.").weather == ANSWER
