"""The OpenAPI document agrees with what the routes take and give."""

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI
from PIL import Image

from tests.server.servers import ANSWER, EDIT, GENERATE, INSPECT, data_url, file_of

RED = data_url(file_of(Image.new("RGB", (20, 20), "red")))
SMALL = {"prompt": "a", "size": "16x64", "window": 1, "user": "ann"}
STREAM = {"stream": True, "partial_images": 1}


@pytest.fixture(scope="module")
def document(served):
    return served.call("/openapi.json").json


def closed(schema):
    """A copy that allows no property which the schema does not name."""
    if isinstance(schema, list):
        return [closed(one) for one in schema]
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "properties" in schema else {}
    return {key: closed(value) for key, value in schema.items()} | strict


def validate(value, content, document):
    jsonschema.validate(value, closed(content["schema"] | {"components": document["components"]}))


def test_it_is_an_openapi_document(document):
    assert OpenAPI.model_validate(document).security == [{"apiKey": []}]
    assert "--" not in str(document)  # A caller has no flags.


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (GENERATE, SMALL | {"n": 2, "seed": 1, "guidance_scale": 1.5, "quality": "hd"}),
        (GENERATE, SMALL | {"response_format": "url", "logprobs": True}),
        (GENERATE, SMALL | STREAM | {"logprobs": True}),
        (ANSWER, SMALL | {"task": "t2i", "tokens": True, "logprobs": True}),
        (GENERATE, {"prompt": ""}),
        (EDIT, SMALL | STREAM | {"image": [RED, RED]}),
        (EDIT, SMALL | {"image": RED, "mask": data_url(file_of(Image.new("RGBA", (20, 20))))}),
        (ANSWER, SMALL | STREAM | {"max_images": 2, "max_text_tokens": 6, "seed": 4}),
        (INSPECT, {"image": RED}),
        ("/v1/models", None),
        ("/health", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_requests_and_replies_fit_their_schemas(served, document, route, body):
    operation = document["paths"][route]["get" if body is None else "post"]
    if body is not None:
        validate(body, operation["requestBody"]["content"]["application/json"], document)
    reply = served.call(route, body)
    assert reply.status == (400 if body == {"prompt": ""} else 200)
    kind = reply.headers["content-type"].partition(";")[0]
    response = operation["responses"]["200" if reply.status == 200 else "default"]
    for value in reply.events or [reply.json]:
        validate(value, response["content"][kind], document)


@pytest.mark.parametrize("route", [GENERATE, EDIT, ANSWER])
def test_every_documented_field_is_known(served, document, route):
    body = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]
    # With no prompt, or one that is no text, each request is refused before it is run.
    schema = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
    for name in schema["properties"]:
        assert served.call(route, {name: 1}).error["code"] != "unknown_parameter", name
