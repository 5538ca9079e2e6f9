"""The OpenAPI document. Its request fields come from the declarations that parse them."""

from typing import Any

from emu_gen import __version__
from emu_gen.io.declarations import declared
from emu_gen.request import MAX_REFERENCES, Request
from emu_gen.server import schemas
from emu_gen.server.bodies import MAX_TEXT
from emu_gen.server.errors import with_field_names
from emu_gen.server.fields import ALIASES, API_FIELDS, HINTS, route_fields
from emu_gen.server.schemas import Schema, named

_TYPES = {"N": "integer", "X": "number", None: "boolean"}  # by metavar; any other is a string
_TWO_TYPES = {"area": "integer", "window": "integer", "aspect": "number"}  # or a string
_DATA_URL = {"type": "string", "pattern": "^data:", "description": "a data: URL in base64"}
_FILE = {"type": "string", "contentMediaType": "application/octet-stream"}
_MASK = "what may change in the first reference: the transparent part, or else the white part"
_JSON, _EVENTS = "application/json", "text/event-stream"


def openapi_document(needs_key: bool) -> dict[str, Any]:
    images = {_JSON: named("Images"), _EVENTS: named("ImageEvent")}
    model_id = {"name": "id", "in": "path", "required": True, "schema": schemas.TEXT}
    health = _operation("health", "Whether the server takes requests", {_JSON: named("Health")})
    health["responses"]["503"] = {**health["responses"]["200"], "description": "It is stopping"}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "emu-gen",
            "version": __version__,
            "description": "OpenAI's Images API, with stories and questions. The schema of an "
            "event stream is that of each event's data.",
        },
        "security": [{"apiKey": []}] if needs_key else [],
        "paths": {
            "/v1/images/generations": {
                "post": _operation("generate", "Make pictures from text", images) | _body("t2i")
            },
            "/v1/images/edits": {
                "post": _operation("edit", "Edit or combine pictures", images) | _body("x2i")
            },
            "/v1/answers": {
                "post": _operation("answer", "Any task, streamed", {_EVENTS: named("AnswerEvent")})
                | _body(None)
            },
            "/v1/images/inspect": {
                "post": _operation("inspect", "Read a picture", {_JSON: named("Inspection")})
                | _request_body({}, ["image"], references=1)
            },
            "/v1/models": {"get": _operation("models", "List the model", {_JSON: named("Models")})},
            "/v1/models/{id}": {
                "get": _operation("model", "Describe the model", {_JSON: named("Model")})
                | {"parameters": [model_id]}
            },
            "/health": {"get": health | {"security": []}},
            "/metrics": {
                "get": _operation("metrics", "Prometheus metrics", {"text/plain": schemas.TEXT})
            },
        },
        "components": {
            "schemas": schemas.REPLIES,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _content(by_type: dict[str, Schema]) -> dict[str, Any]:
    return {"content": {kind: {"schema": schema} for kind, schema in by_type.items()}}


def _operation(name: str, summary: str, reply: dict[str, Schema]) -> dict[str, Any]:
    responses = {
        "200": {"description": "Success"} | _content(reply),
        "default": {"description": "An error"} | _content({_JSON: named("Error")}),
    }
    return {"operationId": name, "summary": summary, "responses": responses}


def _body(task: str | None) -> dict[str, Any]:
    fields = {name: _field(name) for name in route_fields(task)}
    fields |= {name: {"description": f"Has no effect. {why}."} for name, (_, why) in HINTS.items()}
    required = ["prompt", "image"] if task == "x2i" else ["prompt"]
    return _request_body(fields, required, references=0 if task == "t2i" else MAX_REFERENCES)


def _request_body(fields: Schema, required: list[str], references: int) -> dict[str, Any]:
    def schema(picture: Schema, mask: Schema) -> Schema:
        several = {"type": "array", "items": picture, "maxItems": references}
        pictures: Schema = {"image": {"oneOf": [picture, several]}} if references else {}
        pictures |= {"mask": mask | {"description": _MASK}} if references > 1 else {}
        return {"type": "object", "properties": fields | pictures, "required": required}

    in_json = {"oneOf": [_DATA_URL, schemas.CODES]} if references > 1 else _DATA_URL
    kinds = {_JSON: schema(in_json, _DATA_URL), "multipart/form-data": schema(_FILE, _FILE)}
    return {"requestBody": {"required": True} | _content(kinds)}


def _field(name: str) -> Schema:
    if name == "prompt":
        return {"type": "string", "maxLength": MAX_TEXT, "description": "what to make, or to ask"}
    if name in API_FIELDS:
        return API_FIELDS[name].schema | {"description": API_FIELDS[name].help}
    option = declared(Request)[ALIASES.get(name, name)]
    kind = _TYPES.get(option.metavar, "string")
    help = "what to do, as listed by /v1/models (default: story)" if name == "task" else option.help
    return {
        "type": [_TWO_TYPES[name], "string"] if name in _TWO_TYPES else kind,
        "description": with_field_names(help),
    }
