"""Runs in the Python of the vLLM that the extra pins: reads cases as JSON, and prints what that vLLM finds wrong."""

import json
import os
import sys

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import vllm
from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.envs import environment_variables
from vllm.utils.argparse_utils import FlexibleArgumentParser

MODELS = {
    "/v1/completions": CompletionRequest,
    "/inference/v1/generate": GenerateRequest,
    "/v1/load_lora_adapter": LoadLoRAAdapterRequest,
    "/v1/unload_lora_adapter": UnloadLoRAAdapterRequest,
}


def fault_in(kind, value):
    try:
        if kind == "arguments":
            validate_parsed_serve_args(PARSER.parse_args(value))
        elif kind == "no float16":
            return None if set(value) == set(_FLOAT16_NOT_SUPPORTED_MODELS) else str(_FLOAT16_NOT_SUPPORTED_MODELS)
        elif kind == "variable":
            return None if value in environment_variables else "it is unknown"
        else:
            MODELS[kind].model_validate(value)
            return next((f"{name} is ignored" for name in value if name not in MODELS[kind].model_fields), None)
    except (Exception, SystemExit) as error:
        return repr(error)


PARSER = make_arg_parser(FlexibleArgumentParser(allow_abbrev=False))
print("\n" + json.dumps({"version": vllm.__version__, "faults": [fault_in(*case) for case in json.load(sys.stdin)]}))
