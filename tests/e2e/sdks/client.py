"""Makes model calls with the official SDKs, which validate each event and put the replies together.

Usage: client.py ORIGIN MODEL RESULT

Each SDK makes the calls in `converse`, and RESULT gets what it read, in the same terms for all.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anthropic
import openai
from google import genai

Json = dict[str, Any]

ORIGIN, MODEL, RESULT = sys.argv[1:]
OPTIONS: Json = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
SCHEMA: Json = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def reply(thought: str, text: str, calls: list[Any], is_cut: bool, usage: list[int]) -> Json:
    """`usage` is all input, its cached part, and the output."""
    return {"thought": thought, "text": text, "calls": calls, "is_cut": is_cut, "usage": usage}


class Responses:
    def __init__(self) -> None:
        self.api = openai.OpenAI(base_url=f"{ORIGIN}/v1", **OPTIONS).responses
        self.history: list[Any] = []

    def call(self, streams: bool) -> Json:
        request: Json = {
            "model": MODEL,
            "input": self.history,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "tools": [
                {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False},
                {"type": "custom", "name": "note"},
            ],
        }
        response = self.streamed(request) if streams else self.api.create(**request)
        self.history += response.output
        thought, calls = "", []
        for item in response.output:
            if item.type == "reasoning":
                thought += "".join(part.text for part in item.summary)
            elif item.type != "message":
                is_function = item.type == "function_call"
                calls.append([item.name, json.loads(item.arguments) if is_function else item.input])
                result = {"type": f"{item.type}_output", "call_id": item.call_id}
                self.history.append({**result, "output": f"result {len(calls)}"})
        usage, details = response.usage, response.incomplete_details
        counts = [usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens]
        is_cut = details is not None and details.reason == "max_output_tokens"
        return reply(thought, response.output_text, calls, is_cut, counts)

    def streamed(self, request: Json) -> Any:
        with self.api.stream(**request) as stream:
            events = list(stream)
            last = events[-1]
            # The helper has a final response only for a reply that was not cut.
            is_cut = last.type == "response.incomplete"
            response = last.response if is_cut else stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == response.output_text
        return response


class Chat:
    def __init__(self) -> None:
        self.api = openai.OpenAI(base_url=f"{ORIGIN}/v1", **OPTIONS).chat.completions
        self.history: list[Any] = []

    def call(self, streams: bool) -> Json:
        tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
        request: Json = {"model": MODEL, "messages": self.history, "tools": [tool]}
        completion = self.streamed(request) if streams else self.api.create(**request)
        choice, usage = completion.choices[0], completion.usage
        message, calls = choice.message, []
        self.history.append(message)
        for call in message.tool_calls or []:
            calls.append([call.function.name, json.loads(call.function.arguments)])
            result = {"role": "tool", "tool_call_id": call.id}
            self.history.append({**result, "content": f"result {len(calls)}"})
        extra = message.model_extra
        thought = extra.get("reasoning_content") or extra.get("reasoning") or ""
        cached = usage.prompt_tokens_details.cached_tokens
        counts = [usage.prompt_tokens, cached, usage.completion_tokens]
        is_cut = choice.finish_reason == "length"
        return reply(thought, message.content or "", calls, is_cut, counts)

    def streamed(self, request: Json) -> Any:
        with self.api.stream(**request, stream_options={"include_usage": True}) as stream:
            try:
                return stream.get_final_completion()
            except openai.LengthFinishReasonError as error:
                return error.completion


class Messages:
    def __init__(self) -> None:
        self.api = anthropic.Anthropic(base_url=ORIGIN, **OPTIONS).messages
        self.history: list[Any] = []

    def call(self, streams: bool) -> Json:
        request: Json = {
            "model": MODEL,
            "max_tokens": 4096,
            "messages": self.history,
            "thinking": {"type": "adaptive"},
            "tools": [{"name": "weather", "input_schema": SCHEMA}],
        }
        message = self.streamed(request) if streams else self.api.create(**request)
        self.history.append({"role": "assistant", "content": message.content})
        thought, text, calls, results = "", "", [], []
        for block in message.content:
            if block.type == "thinking":
                thought += block.thinking
            elif block.type == "text":
                text += block.text
            else:
                calls.append([block.name, block.input])
                result = {"type": "tool_result", "tool_use_id": block.id}
                results.append({**result, "content": f"result {len(calls)}"})
        if results:
            self.history.append({"role": "user", "content": results})
        usage = message.usage
        cached = usage.cache_read_input_tokens
        everything = usage.input_tokens + cached + usage.cache_creation_input_tokens
        counts = [everything, cached, usage.output_tokens]
        return reply(thought, text, calls, message.stop_reason == "max_tokens", counts)

    def streamed(self, request: Json) -> Any:
        with self.api.stream(**request) as stream:
            return stream.get_final_message()


class Gemini:
    def __init__(self) -> None:
        self.client = genai.Client(api_key="none", http_options={"base_url": ORIGIN})
        self.history: list[Any] = []

    def call(self, streams: bool) -> Json:
        tool = {"function_declarations": [{"name": "weather", "parameters": SCHEMA}]}
        request: Json = {"model": MODEL, "contents": self.history, "config": {"tools": [tool]}}
        if streams:
            chunks = list(self.client.models.generate_content_stream(**request))
        else:
            chunks = [self.client.models.generate_content(**request)]
        parts = [part for chunk in chunks for part in chunk.parts]
        self.history.append({"role": "model", "parts": parts})
        calls, results = [], []
        for call in (part.function_call for part in parts if part.function_call):
            calls.append([call.name, call.args])
            # As the SDK's own helper does, it leaves out the id.
            response = {"output": f"result {len(calls)}"}
            results.append({"function_response": {"name": call.name, "response": response}})
        if results:
            self.history.append({"role": "user", "parts": results})
        thought = "".join(part.text for part in parts if part.thought)
        text = "".join(part.text or "" for part in parts if not part.thought)
        usage = chunks[-1].usage_metadata
        output = usage.total_token_count - usage.prompt_token_count
        counts = [usage.prompt_token_count, usage.cached_content_token_count, output]
        is_cut = chunks[-1].candidates[0].finish_reason == "MAX_TOKENS"
        return reply(thought, text, calls, is_cut, counts)


def error_of(call: Callable[[], Json]) -> Json:
    try:
        return call()
    except (openai.APIResponseValidationError, anthropic.APIResponseValidationError):
        raise
    except (openai.OpenAIError, anthropic.APIError, genai.errors.APIError) as error:
        return {"error": str(error)}


def converse(sdk: Responses | Chat | Messages | Gemini) -> list[Json]:
    def ask(prompt: str, streams: bool = True) -> Json:
        said = {"parts": [{"text": prompt}]} if isinstance(sdk, Gemini) else {"content": prompt}
        sdk.history.append({"role": "user", **said})
        return sdk.call(streams)

    return [
        ask("Look."),
        sdk.call(streams=True),
        ask("Look again.", streams=False),
        sdk.call(streams=True),
        ask("Tell me more."),
        error_of(lambda: ask("Fail at once.")),
        error_of(lambda: ask("Fail later.")),
    ]


SDKS = (Responses, Chat, Messages, Gemini)
Path(RESULT).write_text(json.dumps([converse(sdk()) for sdk in SDKS]))
