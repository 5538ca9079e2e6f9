"""The types of the replies. mypy holds the code to them, and Pydantic makes their JSON schemas."""

from typing import Annotated, Any, Literal, NotRequired, TypeAlias

from pydantic import Field
from typing_extensions import TypedDict  # Before Python 3.12, Pydantic cannot read typing's.

Base64: TypeAlias = Annotated[str, Field(json_schema_extra={"contentEncoding": "base64"})]
Format: TypeAlias = Literal["png", "jpeg", "webp", "tiff"]


class OptionReference(TypedDict):
    """An option that a message refers to, by its name in Python."""

    option: str
    value: str | float | bool | None


Parts: TypeAlias = list[str | OptionReference]


class PictureFault(TypedDict):
    """What is wrong with a reference, counted from 0, or with the mask. It follows their name."""

    index: int | None
    fault: Parts


class Error(TypedDict):
    """`message` is `parts` in the API's spelling, after the name of `option` if there is one."""

    message: str
    type: str
    param: str | None
    code: str
    option: str | None
    parts: Parts
    picture: PictureFault | None


class ErrorReply(TypedDict):
    error: Error


class ErrorEvent(ErrorReply):
    type: Literal["error"]


class Notes(TypedDict):
    notes: list[str]
    note_parts: list[Parts]


class Summary(Notes):
    model: str
    safety_identifier: NotRequired[str]


class TokenCounts(TypedDict):
    image_tokens: int
    text_tokens: int


class Usage(TypedDict):
    input_tokens: int
    input_tokens_details: TokenCounts
    output_tokens: int
    output_tokens_details: TokenCounts
    total_tokens: int


class Likelihoods(TypedDict, total=False):
    tokens: list[int]
    logprobs: list[float]


class ImageFormat(TypedDict):
    size: str
    output_format: Format
    background: str
    quality: str


class ImageResult(Likelihoods):
    seed: int
    text: list[str]
    b64_json: NotRequired[Base64]
    url: NotRequired[str]


class Images(ImageFormat, Summary):
    created: int
    data: list[ImageResult]
    usage: Usage


class ImageEvent(ImageFormat):
    created_at: int
    index: int


class ImagePartial(ImageEvent):
    type: Literal["image_generation.partial_image", "image_edit.partial_image"]
    b64_json: Base64
    partial_image_index: int
    finished_height: int


class ImageCompleted(ImageEvent, ImageResult, Summary):
    type: Literal["image_generation.completed", "image_edit.completed"]
    usage: Usage


class Adapter(TypedDict):
    name: str
    scale: float
    digest: str


class Settings(TypedDict):
    """What decides a picture. `options` and `adapters` can be compared with those of `Model`."""

    request: dict[str, Any]
    options: dict[str, Any]
    adapters: list[Adapter]


class Answer(TypedDict):
    answer: int


class AnswerQueued(Answer):
    type: Literal["answer.queued"]


class AnswerStarted(Answer, Settings, Summary):
    type: Literal["answer.started"]
    task: str
    seed: int | None


class AnswerTokens(Answer):
    type: Literal["answer.tokens"]
    ids: list[int]


class AnswerText(Answer):
    type: Literal["answer.text.delta", "answer.text.done"]
    kind: Annotated[str, Field(description="text, global_cot or image_cot")]
    text: str


class Extent(Answer):
    index: int
    rows: int
    diagonals: NotRequired[int]


class AnswerProgress(Extent):
    type: Literal["answer.image.rows", "answer.image.diagonals"]
    grid: list[int]
    progress: float


class AnswerPartial(Extent):
    type: Literal["answer.image.partial"]
    output_format: Format
    b64_json: Base64


class AnswerImage(Answer, Notes):
    type: Literal["answer.image.done"]
    index: int
    size: str
    output_format: Format
    b64_json: Base64


class AnswerCompleted(Answer, Likelihoods):
    type: Literal["answer.completed"]
    ended: str
    usage: Usage
    passes: int
    seconds: dict[str, float]
    prompt_tokens: NotRequired[list[int]]


AnswerEvent: TypeAlias = (
    AnswerQueued | AnswerStarted | AnswerTokens | AnswerText
    | AnswerProgress | AnswerPartial | AnswerImage | AnswerCompleted
)  # fmt: skip


class StoredSettings(Settings):
    model: str | None
    references: int
    reference_digests: list[str | None]
    mask: bool


class Inspection(Notes):
    """A huge picture is shrunk as it is read. `size` and `digest` are those of the result."""

    size: str
    digest: str
    full_size_digest: str | None
    b64_json: Annotated[Base64, Field(description="a JPEG preview")]
    settings: StoredSettings | None


class Task(TypedDict):
    defaults: dict[str, Any]
    examples: list[str]


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: NotRequired[
        Annotated[str, Field(description="the loaded model, if `id` is an adapter")]
    ]
    options: dict[str, Any]
    vq: Annotated[str, Field(description="the fingerprint of the VQ network")]
    adapters: list[Adapter]
    limits: dict[str, int]
    tasks: dict[str, Task]


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Health(TypedDict):
    status: Literal["ok", "stopping"]
    running: int
    waiting: int
