import json

import pytest
from msgspec import Struct

from fabula.agents.models.chat import ChatMessage, ChatRequest
from fabula.agents.models.choice import Endpoint
from fabula.agents.models.pool import ClientPool
from fabula.agents.models.schema import encode_schema


class Greeting(Struct):
    text: str


@pytest.fixture
async def complete(provider, store):
    """Sends one request to `model`, where `responses/NAME` is `openai/NAME` through the Responses API."""
    pool = ClientPool(store)

    async def send_request(model, stream=False, user="Say hello.", on_text=lambda text: None, request=(), **settings):
        if model.startswith("responses/"):
            model, settings = model.replace("responses/", "openai/"), settings | {"api": "responses"}
        client = pool.get_client(Endpoint(model, **settings), 8)
        await client.open()
        messages = (ChatMessage("system", "Be kind."), ChatMessage("user", user))
        fields = {"messages": messages, "schema": json.loads(encode_schema(Greeting)), "temperature": 0.5}
        return await client.complete(
            ChatRequest(**fields | {"max_tokens": 100} | dict(request)), on_text if stream else None
        )

    yield send_request
    await pool.close()
