"""The JSON schemas of the replies, for the OpenAPI document."""

from typing import Any

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
_WHOLE: Schema = {"type": "integer"}
_NUMBER: Schema = {"type": "number"}
_MAP: Schema = {"type": "object"}
_BASE64: Schema = {"type": "string", "contentEncoding": "base64"}


def named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(required: dict[str, Schema], **optional: Schema) -> Schema:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _one_of(*choices: str) -> Schema:
    return {"type": "string", "enum": list(choices)}


def _or_null(schema: Schema) -> Schema:
    return schema | {"type": [schema["type"], "null"]}


def _image_event(kind: str, fields: dict[str, Schema], **optional: Schema) -> Schema:
    types = _one_of(f"image_generation.{kind}", f"image_edit.{kind}")
    head = {"type": types, "created_at": _WHOLE, "index": _WHOLE, "b64_json": _BASE64}
    return _object(head | _PICTURE | fields, **optional)


def _answer_event(kind: str, fields: dict[str, Schema], **optional: Schema) -> Schema:
    return _object({"type": _one_of(f"answer.{kind}"), "answer": _WHOLE} | fields, **optional)


CODES = _object({"grid": _list(_WHOLE), "codes": _list(_WHOLE), "vq": TEXT}, picture=TEXT) | {
    "description": "a reference as codes, with the fingerprint of their VQ network. For keep_size "
    "or a mask, picture is a data: URL that gives the size and the pixels outside the mask"
}
_FORMAT = _one_of("png", "jpeg", "webp")
_PICTURE = {"size": TEXT, "output_format": _FORMAT, "background": TEXT, "quality": TEXT}
_SUMMARY = {"model": TEXT, "notes": _list(TEXT)}
_RESULT = {"seed": _WHOLE, "text": _list(TEXT)}
_LIKELIHOODS = {"tokens": _list(_WHOLE), "logprobs": _list(_NUMBER)}
_USAGE = {"usage": named("Usage")}
_PASSAGE = {"kind": _one_of("text", "global_cot", "image_cot"), "text": TEXT}
_PROGRESS = {"index": _WHOLE, "rows": _WHOLE, "grid": _list(_WHOLE), "progress": _NUMBER}
_TOKENS = _object({"image_tokens": _WHOLE, "text_tokens": _WHOLE})
_ERROR = {"error": _object({"message": TEXT, "type": TEXT, "param": _or_null(TEXT), "code": TEXT})}
_ERROR_EVENT = _object({"type": _one_of("error")} | _ERROR)

REPLIES: dict[str, Schema] = {
    "Error": _object(_ERROR),
    "Usage": _object(
        {
            "input_tokens": _WHOLE,
            "input_tokens_details": _TOKENS,
            "output_tokens": _WHOLE,
            "output_tokens_details": _TOKENS,
            "total_tokens": _WHOLE,
        }
    ),
    "Images": _object(
        {
            "created": _WHOLE,
            "data": _list(_object(_RESULT, b64_json=_BASE64, url=TEXT, **_LIKELIHOODS)),
        }
        | _USAGE
        | _PICTURE
        | _SUMMARY,
        safety_identifier=TEXT,
    ),
    "ImageEvent": {
        "oneOf": [
            _image_event(
                "partial_image", {"partial_image_index": _WHOLE, "finished_height": _WHOLE}
            ),
            _image_event(
                "completed", _RESULT | _USAGE | _SUMMARY, safety_identifier=TEXT, **_LIKELIHOODS
            ),
            _ERROR_EVENT,
        ]
    },
    "AnswerEvent": {
        "oneOf": [
            _answer_event(
                "started", {"task": TEXT, "seed": _WHOLE} | _SUMMARY, safety_identifier=TEXT
            ),
            _answer_event("queued", {}),
            _answer_event("tokens", {"ids": _list(_WHOLE)}),
            _answer_event("text.delta", _PASSAGE),
            _answer_event("text.done", _PASSAGE),
            _answer_event("image.rows", _PROGRESS, diagonals=_WHOLE),
            _answer_event("image.diagonals", _PROGRESS | {"diagonals": _WHOLE}),
            _answer_event(
                "image.partial",
                {"index": _WHOLE, "rows": _WHOLE, "output_format": _FORMAT, "b64_json": _BASE64},
                diagonals=_WHOLE,
            ),
            _answer_event(
                "image.done",
                {"index": _WHOLE, "size": TEXT, "output_format": _FORMAT, "b64_json": _BASE64},
            ),
            _answer_event(
                "completed",
                {"ended": TEXT, "passes": _WHOLE, "seconds": _MAP} | _USAGE,
                prompt_tokens=_list(_WHOLE),
                **_LIKELIHOODS,
            ),
            _ERROR_EVENT,
        ]
    },
    "Inspection": _object(
        {
            "size": TEXT,
            "b64_json": _BASE64 | {"description": "a JPEG preview"},
            "settings": _or_null(
                _object(
                    {
                        "request": _MAP,
                        "model": _or_null(TEXT),
                        "references": _WHOLE,
                        "mask": {"type": "boolean"},
                    }
                )
            ),
            "notes": _list(TEXT),
        }
    ),
    "Model": _object(
        {
            "id": TEXT,
            "object": _one_of("model"),
            "created": _WHOLE,
            "owned_by": TEXT,
            "options": _MAP,
            "tasks": _MAP
            | {"additionalProperties": _object({"defaults": _MAP, "examples": _list(TEXT)})},
        }
    ),
    "Models": _object({"object": _one_of("list"), "data": _list(named("Model"))}),
    "Health": _object({"status": _one_of("ok", "stopping"), "running": _WHOLE, "waiting": _WHOLE}),
}
