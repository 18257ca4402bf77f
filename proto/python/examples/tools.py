"""Lets a chat model call a tool, and gives it the result: python tools.py HOST:PORT QUESTION"""

import json
import sys

import gramline

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}

address, question = sys.argv[1:]
messages: list[gramline.Message] = [{"role": "user", "content": question}]
with gramline.Client(address) as client:
    result = client.generate(messages=messages, tools=[WEATHER], max_tokens=64, temperature=0)
    if result.tool_calls:
        messages.append(result.as_message())
        for call in result.tool_calls:
            report = f"It is sunny in {json.loads(call.function.arguments).get('city')}."
            messages.append({"role": "tool", "tool_call_id": call.id, "content": report})
        result = client.generate(messages=messages, tools=[WEATHER], max_tokens=64, temperature=0)
    print(result.text)
