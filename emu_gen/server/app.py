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
from emu_gen.server.access import Access
from emu_gen.server.bodies import Body, read_body
from emu_gen.server.fields import Wish, no_such_model, read_fields
from emu_gen.server.guard import Guard
from emu_gen.server.images import Call
from emu_gen.server.orders import Order, Watch
from emu_gen.server.planning import Planner
from emu_gen.server.refusals import Refusal, bad_field
from emu_gen.server.replies import Deferred, error_reply, json_reply, send_events, while_connected
from emu_gen.server.worker import Worker

NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def create_app(
    worker: Worker, access: Access, defaults: Mapping[str, Any], page: bool = True
) -> FastAPI:
    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)
    app.add_middleware(Guard, access=access, metrics=worker.metrics)
    app.add_exception_handler(EmuError, lambda _, error: error_reply(error))
    app.add_exception_handler(HTTPException, _no_such_route)
    planner, name = Planner(worker.pipeline, defaults), worker.pipeline.checkpoint.name
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "emu-gen"}

    @app.post("/v1/images/generations")
    async def generations() -> Response:
        return Deferred(partial(_exchange, worker, planner, "t2i"))

    @app.post("/v1/images/edits")
    async def edits() -> Response:
        return Deferred(partial(_exchange, worker, planner, "x2i"))

    @app.post("/v1/answers")
    async def answer() -> Response:
        return Deferred(partial(_exchange, worker, planner, None))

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
        status = "stopping" if worker.stopping else "ok"
        return json_reply({"status": status} | worker.load(), 503 if worker.stopping else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    if page:
        from emu_gen.server.page import add_page

        add_page(app, worker, planner, NO_TELEMETRY)
    return app


def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path'][:200]}: {error.detail}"
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    return error_reply(Refusal(error.status_code, code, message, headers={**(error.headers or {})}))


async def _exchange(
    worker: Worker, planner: Planner, task: str | None, scope: Scope, receive: Receive, send: Send
) -> None:
    """`task` is None on our own route, where the caller names it."""

    async def reply(order: Order, wish: Wish, references: list[bytes]) -> None:
        plans = await planner.plans(wish.options, references, wish.count)
        references.clear()
        order.start(plans, Watch(progress=task is None, partials=wish.partials))
        call = Call(order, wish, plans[0])
        if wish.stream:
            await send_events(send, images.streamed(call) if task else answers.streamed(call))
        else:
            await json_reply(await images.whole(call))(scope, receive, send)

    with worker.order() as order:
        body = await read_body(Request(scope, receive), planner)
        wish = _wish(body, task, worker.pipeline.checkpoint.name)
        await while_connected(receive, reply(order, wish, body.references))


def _wish(body: Body, task: str | None, model: str) -> Wish:
    if task is None:
        wish = read_fields({"task": "story"} | body.fields, model, without=["n"], stream=True)
        if not wish.stream:
            raise bad_field("stream", "this route always streams", "unsupported_value")
        return wish
    wish = read_fields(body.fields, model, without=["task", "max_images"])
    if task == "t2i" and body.references:
        raise bad_field("image", "references go to /v1/images/edits", "unknown_parameter")
    if task == "x2i" and not body.references:
        raise bad_field("image", "is required", "missing_required_parameter")
    return wish
