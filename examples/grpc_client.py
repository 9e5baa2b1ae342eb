"""Stream an answer from Baton's gRPC service: python examples/grpc_client.py [ADDRESS] [TEXT]

The service takes and gives token ids. In `k3-mini`, a byte's id is its value.
"""

import sys

import grpc

from cluster_api.proto.generation_pb2 import GenerateRequest, Sampling
from cluster_api.proto.router_pb2_grpc import RouterStub


def main(address: str = "127.0.0.1:8001", text: str = "Hello") -> None:
    sampling = Sampling(max_tokens=32, temperature=0, ignore_eos=True)
    request = GenerateRequest(token_ids=list(text.encode()), sampling=sampling)
    with grpc.insecure_channel(address) as channel:
        for output in RouterStub(channel).Generate(request):
            if output.HasField("placement"):
                where = output.placement
                print(f"{where.prefill_worker} -> {where.decode_worker}", file=sys.stderr)
            print("".join(map(chr, output.token_ids)), end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
