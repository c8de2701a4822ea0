"""Sends one request over Triton's gRPC stream. It runs in Triton's environment, which has the client.

Prints each response as a line of JSON. A line on its input cancels the request.
"""

import json
import queue
import sys
import threading

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import triton_to_np_dtype


def main(address, model, request):
    client = grpc.InferenceServerClient(address)
    types = {each.name: each.datatype for each in client.get_model_metadata(model).inputs}
    request = json.loads(request)
    wanted = request.pop("outputs", [])
    inputs, parameters = [], {}
    for name, given in request.items():
        if name not in types:
            parameters[name] = given
            continue
        values = given if isinstance(given, list) else [given]
        if types[name] == "BYTES":
            values = [value.encode(errors="surrogateescape") for value in values]
        inputs.append(grpc.InferInput(name, [len(values)], types[name]))
        inputs[-1].set_data_from_numpy(np.array(values, dtype=triton_to_np_dtype(types[name])))

    def cancel_when_told():
        if sys.stdin.buffer.raw.read(1):
            client.stop_stream(cancel_requests=True)

    arrivals = queue.Queue()
    client.start_stream(lambda result, error: arrivals.put((result, error)))
    outputs = [grpc.InferRequestedOutput(name) for name in wanted]
    client.async_stream_infer(
        model, inputs, outputs=outputs, parameters=parameters, enable_empty_final_response=True
    )
    threading.Thread(target=cancel_when_told, daemon=True).start()
    while True:
        result, error = arrivals.get()
        if error:
            print(json.dumps({"error": error.message()}))
            break
        response = result.get_response()
        if names := [each.name for each in response.outputs]:
            print(json.dumps({name: result.as_numpy(name)[0].decode() for name in names}), flush=True)
        if response.parameters["triton_final_response"].bool_param:
            break
    client.stop_stream()


if __name__ == "__main__":
    main(*sys.argv[1:])
