"""The routes."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from emu_gen.checkpoint.adapter_set import AdapterSet
from emu_gen.media.masks import openai_mode
from emu_gen.media.metadata import lossy_mask_notes
from emu_gen.pipeline import Plan
from emu_gen.request import Request as ModelRequest
from emu_gen.server import answers, images, schemas
from emu_gen.server.access import AccessPolicy
from emu_gen.server.bodies import RequestBody, read_body
from emu_gen.server.catalog import describe_model
from emu_gen.server.engine_loop import EngineLoop
from emu_gen.server.errors import ApiError, bad_field
from emu_gen.server.fields import ApiOptions, no_such_model, read_fields
from emu_gen.server.images import ApiCall
from emu_gen.server.inspection import inspect_picture
from emu_gen.server.middleware import GuardMiddleware
from emu_gen.server.openapi import openapi_document
from emu_gen.server.planning import RequestPlanner, kept_pixels
from emu_gen.server.replies import (
    HandlerResponse,
    json_reply,
    send_events,
    while_connected,
)
from emu_gen.server.static import add_page
from emu_gen.server.submission import Subscription
from emu_gen.server.uploads import UploadBudget

NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def create_app(
    engine: EngineLoop,
    access: AccessPolicy,
    defaults: Mapping[str, Any],
    adapters: Mapping[str, AdapterSet],
    page: bool = True,
    metadata: bool = True,
) -> FastAPI:
    # The routes parse their own bodies, so FastAPI cannot describe them. `openapi.py` does.
    app = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)
    app.add_middleware(GuardMiddleware, access=access, metrics=engine.metrics)
    app.add_exception_handler(HTTPException, _no_such_route)
    planner = RequestPlanner(engine.pipeline, defaults, adapters)
    described = {name: describe_model(planner, name) for name in planner.models}
    document = openapi_document(access.key is not None)
    handlers = PostHandlers(engine, planner, UploadBudget(engine), metadata)

    @app.post("/v1/images/generations")
    async def generations() -> Response:
        return HandlerResponse(partial(handlers.generate, "t2i"))

    @app.post("/v1/images/edits")
    async def edits() -> Response:
        return HandlerResponse(partial(handlers.generate, "x2i"))

    @app.post("/v1/answers")
    async def answer() -> Response:
        return HandlerResponse(partial(handlers.generate, None))

    @app.post("/v1/images/inspect")
    async def inspect(request: Request) -> Response:
        return json_reply(await handlers.inspect(request))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_reply(document)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_reply({"object": "list", "data": [*described.values()]})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        if asked not in described:
            raise no_such_model(asked, described)
        return json_reply(described[asked])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        status = "stopping" if engine.stopping else "ok"
        return json_reply({"status": status} | engine.load(), 503 if engine.stopping else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    if page:
        add_page(app)
    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path'][:200]}: {error.detail}"
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    raise ApiError(error.status_code, code, message, headers={**(error.headers or {})})


@dataclass(frozen=True)
class PostHandlers:
    engine: EngineLoop
    planner: RequestPlanner
    uploads: UploadBudget
    metadata: bool  # whether pictures may carry their settings

    async def generate(self, task: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        """`task` is None on our own route, where the caller names it."""
        with self.engine.submission() as submission, ExitStack() as until_answered:
            with self.uploads.receiving(Request(scope, receive)) as request:
                body = await read_body(request, self.planner)
                options = self._read_options(body, task)
                submission.reserve(options.n)
                planning = self._plans(task, body, options, until_answered)
                plans = await while_connected(receive, planning)
                del body, planning  # The uploads must leave memory when they leave the budget.
            wanted = Subscription(
                task is None, options.partial_images, options.previews, options.tokens
            )
            submission.start(plans, wanted)
            record = self.engine.pipeline.record_of(plans[0].adapters)
            call = ApiCall(submission, options, plans[0], record)
            if options.stream:
                events = images.streamed(call) if task else answers.streamed(call)
                await while_connected(receive, send_events(send, events))
            else:
                reply = await while_connected(receive, images.whole(call))
                await json_reply(reply)(scope, receive, send)

    async def _plans(
        self, task: str | None, body: RequestBody, options: ApiOptions, held: ExitStack
    ) -> list[Plan]:
        fields: dict[str, Any] = options.request | {"mask": body.mask}
        defaults = self.planner.defaults if options.server_defaults else {}
        request = ModelRequest(**fields, images=tuple(body.references))
        if request.keeps_size:
            pixels = await self.planner.read(kept_pixels, request)
            held.enter_context(self.uploads.keeping(pixels, options.n))
        if task and body.mask is not None and options.request.get("mask_mode") is None:
            mode = await self.planner.decode([body.mask], partial(openai_mode, body.mask))
            request = replace(request, mask_mode=mode)
        return await self.planner.plans(request, defaults, options.model, options.n)

    async def inspect(self, request: Request) -> schemas.Inspection:
        """It needs no pass, so it takes no place in the queue."""
        with self.uploads.receiving(request) as limited:
            body = await read_body(limited, self.planner)
            picture = body.references[0] if len(body.references) == 1 else None
            if body.fields or body.mask is not None or not isinstance(picture, bytes):
                raise bad_field("image", "this route takes one picture, and no other field")
            reading = self.planner.decode([picture], partial(inspect_picture, picture))
            return await while_connected(request.receive, reading)

    def _read_options(self, body: RequestBody, task: str | None) -> ApiOptions:
        options = read_fields(body.fields, task, self.planner.models, self.metadata)
        if task == "t2i" and body.references:
            raise bad_field("image", "references go to /v1/images/edits", "unknown_parameter")
        if task == "t2i" and body.mask is not None:
            raise bad_field("mask", "goes to /v1/images/edits", "unknown_parameter")
        if task == "x2i" and not body.references:
            raise bad_field("image", "is required", "missing_required_parameter")
        if body.mask is not None or "extend" in options.request:
            format = options.output_format
            options.notes += lossy_mask_notes(format, f"The format {format}")
        return options
