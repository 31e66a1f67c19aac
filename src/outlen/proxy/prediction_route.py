"""`POST /outlen/predict`: a request body in, and its prediction out. Nothing is queued, forwarded or recorded."""

from dataclasses import asdict

from aiohttp import web

from outlen.common.jsontext import loads
from outlen.errors import UsageError
from outlen.proxy.predicting import Predicting
from outlen.proxy.relay import Refusal, read_body
from outlen.request.parser import as_request
from outlen.request.shape import shape_of

ROUTE = ("POST", "/outlen/predict")


async def answer(predicting: Predicting, request: web.BaseRequest) -> web.Response:
    example = 'Send what you would send to the LLM, such as {"prompt": "Why?"}.'
    try:
        body = loads(await read_body(request))
    except ValueError:
        raise Refusal(400, "not_json", f"The body is not plain JSON. {example}") from None
    try:
        shape = shape_of(as_request(body))
    except UsageError:
        raise Refusal(400, "no_prompt", f"The body has no 'messages', 'prompt' or 'input'. {example}") from None
    prediction = predicting.predict(shape) or predicting.model.predict(shape)  # the first gives none for no text
    return web.json_response(asdict(prediction) | {"model": predicting.model.found.ref})
