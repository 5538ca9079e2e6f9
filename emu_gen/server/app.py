"""The routes."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from emu_gen.errors import EmuError
from emu_gen.server import answers, images
from emu_gen.server.access import AccessPolicy
from emu_gen.server.bodies import RequestBody, read_body
from emu_gen.server.engine_loop import EngineLoop
from emu_gen.server.errors import ApiError, bad_field
from emu_gen.server.fields import ApiOptions, no_such_model, read_fields
from emu_gen.server.images import ApiCall
from emu_gen.server.middleware import GuardMiddleware
from emu_gen.server.planning import RequestPlanner
from emu_gen.server.replies import (
    HandlerResponse,
    error_reply,
    json_reply,
    send_events,
    while_connected,
)
from emu_gen.server.submission import Submission, Subscription

NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def create_app(
    engine: EngineLoop, access: AccessPolicy, defaults: Mapping[str, Any], page: bool = True
) -> FastAPI:
    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)
    app.add_middleware(GuardMiddleware, access=access, metrics=engine.metrics)
    app.add_exception_handler(EmuError, lambda _, error: error_reply(error))
    app.add_exception_handler(HTTPException, _no_such_route)
    planner, name = RequestPlanner(engine.pipeline, defaults), engine.pipeline.checkpoint.name
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "emu-gen"}

    @app.post("/v1/images/generations")
    async def generations() -> Response:
        return HandlerResponse(partial(_generate, engine, planner, "t2i"))

    @app.post("/v1/images/edits")
    async def edits() -> Response:
        return HandlerResponse(partial(_generate, engine, planner, "x2i"))

    @app.post("/v1/answers")
    async def answer() -> Response:
        return HandlerResponse(partial(_generate, engine, planner, None))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_reply({"object": "list", "data": [model]})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        if asked != name:
            raise no_such_model(asked, name)
        return json_reply(model)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        status = "stopping" if engine.stopping else "ok"
        return json_reply({"status": status} | engine.load(), 503 if engine.stopping else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    if page:
        from emu_gen.server.page import add_page

        add_page(app, engine, planner, NO_TELEMETRY)
    return app


def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path'][:200]}: {error.detail}"
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    return error_reply(
        ApiError(error.status_code, code, message, headers={**(error.headers or {})})
    )


async def _generate(
    engine: EngineLoop,
    planner: RequestPlanner,
    task: str | None,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    """`task` is None on our own route, where the caller names it."""

    async def reply(submission: Submission, options: ApiOptions, references: list[bytes]) -> None:
        plans = await planner.plans(options.request, references, options.count)
        references.clear()
        submission.start(plans, Subscription(progress=task is None, partials=options.partials))
        call = ApiCall(submission, options, plans[0])
        if options.stream:
            await send_events(send, images.streamed(call) if task else answers.streamed(call))
        else:
            await json_reply(await images.whole(call))(scope, receive, send)

    with engine.submission() as submission:
        body = await read_body(Request(scope, receive), planner)
        options = _read_options(body, task, engine.pipeline.checkpoint.name)
        await while_connected(receive, reply(submission, options, body.references))


def _read_options(body: RequestBody, task: str | None, model: str) -> ApiOptions:
    if task is None:
        options = read_fields({"task": "story"} | body.fields, model, without=["n"], stream=True)
        if not options.stream:
            raise bad_field("stream", "this route always streams", "unsupported_value")
        return options
    options = read_fields(body.fields, model, without=["task", "max_images"])
    if task == "t2i" and body.references:
        raise bad_field("image", "references go to /v1/images/edits", "unknown_parameter")
    if task == "x2i" and not body.references:
        raise bad_field("image", "is required", "missing_required_parameter")
    return options
