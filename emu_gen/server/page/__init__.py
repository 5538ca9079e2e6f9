"""The web page. Gradio draws the controls; pictures go in and out by routes of our own."""

import os
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI, Request, Response
from starlette.routing import Mount

from emu_gen.server.engine_loop import EngineLoop
from emu_gen.server.errors import ApiError
from emu_gen.server.page.gate import Gate
from emu_gen.server.page.layout import build
from emu_gen.server.page.shelf import Shelf, from_upload
from emu_gen.server.page.studio import Studio
from emu_gen.server.planning import RequestPlanner
from emu_gen.server.replies import json_reply

_KEEP = {"Cache-Control": "private, max-age=86400, immutable"}  # a name never gets another picture


def add_page(app: FastAPI, worker: EngineLoop, planner: RequestPlanner, telemetry: Any) -> None:
    """Comes last, since it answers every path that has no route yet."""
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # for the parts that take no argument
    # After every event Gradio would tabulate its timings with pandas, beside the engine's thread.
    os.environ["GRADIO_ANALYTICS_CACHE_FREQUENCY"] = str(10**9)
    shelf = Shelf()

    @app.post("/page/uploads")
    async def upload(request: Request) -> Response:
        with worker.submission():  # an upload takes memory, so it takes a place in the queue
            item, notes = await planner.read(from_upload, await request.body())
        return json_reply({"name": shelf.add(item), "notes": notes})

    @app.get("/page/pictures/{name}")
    async def picture(name: str, small: str | None = None) -> Response:
        if (item := shelf.get(name)) is None:
            raise ApiError(404, "not_found", "the server no longer has this picture")
        if small is not None or item.file_name is None:  # an upload's own bytes never go back out
            return Response(item.thumbnail, media_type="image/jpeg", headers=_KEEP)
        return Response(item.data, media_type="image/png", headers=_KEEP)

    gr.mount_gradio_app(
        app,
        build(Studio(worker, planner, shelf)),
        path="/",
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css=Path(__file__).with_name("page.css").read_text(encoding="utf-8"),
        footer_links=[],
        app_kwargs={"openapi_url": None, "telemetry": telemetry},
        # Each of these would otherwise follow an environment variable, or be on.
        ssr_mode=False,
        mcp_server=False,
        run_history=False,
        enable_monitoring=False,
        pwa=False,
        show_error=False,
    )
    mount = app.routes[-1]
    assert isinstance(mount, Mount)
    mount.app = Gate(mount.app)
