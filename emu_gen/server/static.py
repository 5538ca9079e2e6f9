"""Serves the web page: static files in `page/`, which call the public API like any client."""

from importlib.resources import files

from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException

# Not `mimetypes`, which on Windows can give a script a type that browsers refuse to run.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def add_page(app: FastAPI) -> None:
    contents = {
        file.name: (file.read_bytes(), _TYPES[suffix])
        for file in files("emu_gen.server").joinpath("page").iterdir()
        if (suffix := file.name.rpartition(".")[2]) in _TYPES
    }

    @app.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await page_file("index.html")

    @app.get("/page/{name}")
    async def page_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        content, kind = contents[name]
        return Response(content, media_type=kind, headers={"Cache-Control": "no-cache"})
