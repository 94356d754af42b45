"""Two replicas of an engine on Ray Serve, behind an HTTP route that speaks the Open Inference Protocol.

serve run --app-dir samples ray_serve:build model=model.onnx
curl http://127.0.0.1:8000/v2/models/model/infer \
    -d '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}]}'
"""

from ray import serve
from starlette.responses import JSONResponse, Response

from engine_io.integrations.ray import deployment
from engine_io.serve import JSON_LENGTH, decode_request, encode_response


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Front:
    def __init__(self, engine):
        self.engine = engine

    async def __call__(self, request):
        try:
            message = decode_request(await request.body(), request.headers.get(JSON_LENGTH))
            outputs = await self.engine.remote(message.tensors, message.outputs)
            body, length = encode_response("model", outputs, message)
        except ValueError as error:  # Ray wraps a replica's error, and keeps its class
            return JSONResponse({"error": str(getattr(error, "cause", error))}, 400)
        if length is None:
            return Response(body, media_type="application/json")
        return Response(body, headers={JSON_LENGTH: str(length)}, media_type="application/octet-stream")


def build(arguments):
    return Front.bind(deployment(arguments["model"], replicas=int(arguments.get("replicas", 2))))
