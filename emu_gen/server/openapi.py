"""The OpenAPI document. Its schemas come from the types that parse the fields and make replies."""

import dataclasses
from typing import Annotated, Any, TypeAlias

from pydantic import Field, TypeAdapter, create_model

from emu_gen import __version__
from emu_gen.io.declarations import declared
from emu_gen.request import MAX_REFERENCES, Request
from emu_gen.server import schemas
from emu_gen.server.bodies import MAX_TEXT, Codes
from emu_gen.server.fields import HINTS, ApiFields, route_fields

_JSON, _FORM, _EVENTS = "application/json", "multipart/form-data", "text/event-stream"
_DataUrl: TypeAlias = Annotated[str, Field(pattern="^data:", description="a data: URL in base64")]
_File: TypeAlias = Annotated[
    str, Field(json_schema_extra={"contentMediaType": "application/octet-stream"})
]


def openapi_document(needs_key: bool) -> dict[str, Any]:
    types: list[Any] = []  # Pydantic is given them all at once, so that they share components.
    slots: list[dict[str, Any]] = []

    def content(by_media_type: dict[str, Any]) -> dict[str, Any]:
        empty: dict[str, dict[str, Any]] = {name: {} for name in by_media_type}
        types.extend(by_media_type.values())
        slots.extend(empty.values())
        return {"content": empty}

    def get(name: str, summary: str, reply: dict[str, Any]) -> dict[str, Any]:
        responses = {
            "200": {"description": "Success"} | content(reply),
            "default": {"description": "An error"} | content({_JSON: schemas.ErrorReply}),
        }
        return {"operationId": name, "summary": summary, "responses": responses}

    def post(name: str, summary: str, body: dict[str, Any], reply: dict[str, Any]) -> Any:
        required = {"requestBody": {"required": True} | content(body)}
        return {"post": get(name, summary, reply) | required}

    image_event = schemas.ImagePartial | schemas.ImageCompleted | schemas.ErrorEvent
    images = {_JSON: schemas.Images, _EVENTS: image_event}
    answers = {_EVENTS: schemas.AnswerEvent | schemas.ErrorEvent}
    one_picture = {
        _JSON: create_model("InspectJson", image=_DataUrl),
        _FORM: create_model("InspectForm", image=_File),
    }
    model_id = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
    health = get("health", "Whether the server takes requests", {_JSON: schemas.Health})
    health["responses"]["503"] = {**health["responses"]["200"], "description": "It is stopping"}
    paths = {
        "/v1/images/generations": post("generate", "Make pictures from text", _body("t2i"), images),
        "/v1/images/edits": post("edit", "Edit or combine pictures", _body("x2i"), images),
        "/v1/answers": post("answer", "Any task, streamed", _body(None), answers),
        "/v1/images/inspect": post(
            "inspect", "Read a picture", one_picture, {_JSON: schemas.Inspection}
        ),
        "/v1/models": {
            "get": get("models", "List the model and its adapters", {_JSON: schemas.Models})
        },
        "/v1/models/{id}": {
            "get": get("model", "Describe one of them", {_JSON: schemas.Model}),
            "parameters": [model_id],
        },
        "/health": {"get": health | {"security": []}},
        "/metrics": {"get": get("metrics", "Prometheus metrics", {"text/plain": str})},
    }
    made, shared = TypeAdapter.json_schemas(
        [(index, "validation", TypeAdapter(one)) for index, one in enumerate(types)],
        ref_template="#/components/schemas/{model}",
    )
    for index, slot in enumerate(slots):
        slot["schema"] = made[index, "validation"]
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "emu-gen",
            "version": __version__,
            "description": "OpenAI's Images API, with stories and questions. The schema of an "
            "event stream is that of each event's data.",
        },
        "security": [{"apiKey": []}] if needs_key else [],
        "paths": paths,
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _body(task: str | None) -> dict[str, Any]:
    """The types of the two bodies that the route for `task` takes. /v1/answers has no task."""
    fields = {name: _field(own) for name, own in route_fields(task).items()}
    for name, (_, reason) in HINTS.items():
        fields[name] = Any, Field(None, description=f"Has no effect. {reason}.")

    def model(kind: str, picture: Any, mask: Any) -> Any:
        several = Annotated[list[picture], Field(max_length=MAX_REFERENCES)]
        pictures: dict[str, Any] = {
            "image": (picture | several, ... if task == "x2i" else None),
            "mask": (mask, Field(None, description="what may change in the first reference")),
        }
        name = {"t2i": "Generation", "x2i": "Edit", None: "Answer"}[task] + kind
        return create_model(name, **fields, **({} if task == "t2i" else pictures))

    return {_JSON: model("Json", _DataUrl | Codes, _DataUrl), _FORM: model("Form", _File, _File)}


def _field(name: str) -> Any:
    if name == "prompt":
        return str, Field(max_length=MAX_TEXT, description="what to make, or to ask")
    if name == "task":
        return str, Field("story", description="what to do, as listed by /v1/models")
    if own := ApiFields.model_fields.get(name):
        return own.annotation, own
    kind: Any = next(one.type for one in dataclasses.fields(Request) if one.name == name)
    description = declared(Request)[name].help
    return kind | str if name in ("size", "area") else kind, Field(None, description=description)
