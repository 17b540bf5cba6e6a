"""A real llama.cpp server answers as a judge. Its model is tiny, so this tests only the protocol."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from testkit.server import Server, eventually
from tests.support.judges import answered

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800)]
PROJECT = Path(__file__).parents[2]
PEERS = PROJECT / ".peers"
KEY = "key-for-this-test"
# The guide recommends these. With them, the server lets the model write nothing but a valid answer.
SCHEMA = {
    "type": "object",
    "properties": {"reason": {"type": "string", "maxLength": 200}, "pass": {"type": "boolean"}},
    "required": ["reason", "pass"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "grade", "schema": SCHEMA}}


def llama_server():
    prefix = PEERS / "llama.cpp"
    if not (prefix / "bin" / "llama-server").exists():
        create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "llama.cpp=*=cpu*"]
        subprocess.run(create, check=True)
    return prefix / "bin" / "llama-server"


def small_model(scratch):
    model = PEERS / "SmolLM2-135M-Instruct.gguf"
    if not model.exists():
        python, partial = scratch / "bin" / "python", model.with_suffix(".partial")
        subprocess.run([sys.executable, "-m", "venv", scratch], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "gguf>=0.17,<1", "huggingface_hub"], check=True)
        convert = [
            python,
            "-P",
            PROJECT / "tests/support/gguf_from_hub.py",
            f"HuggingFaceTB/{model.stem}",
            partial,
        ]
        subprocess.run(convert, check=True, env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"})
        partial.rename(model)
    return model


@pytest.fixture
def llama(tmp_path):
    """The base URL of a running server."""
    command = [llama_server(), "--model", small_model(tmp_path / "converter"), "--api-key", KEY, "--offline"]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command += ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "4096", "--threads", "1"]
    log = tmp_path / "llama.log"

    def is_ready():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        return False

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            eventually(is_ready, seconds=300)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def test_llama_cpp_answers_as_a_judge(tmp_path, llama):
    common = {"question": "Did the agent answer?", "url": llama, "model": "smol", "timeout": "4m"}
    judges = [
        {"name": "resolved", "api_key": KEY, "parameters": {"temperature": 0, "response_format": FORMAT}},
        {"name": "cut_short", "api_key": KEY, "parameters": {"max_tokens": 2}},
        {"name": "wrong_key", "api_key": "another-key"},
    ]
    settings = {"sampling": {"settle": "1s"}, "judges": [common | judge for judge in judges]}
    with Server(tmp_path / "fleetlens", settings) as server:
        server.send(trace := answered("2 + 2 is 4."))

        def finished():
            items = server.api.get("/api/v1/judges").json()["items"]
            return all(each["calls"] and not each["pending"] for each in items) and items

        resolved, cut_short, wrong_key = eventually(finished, seconds=300, every=1)
        assert resolved["scored"] == 1, resolved
        [score] = eventually(lambda: server.run(trace)["scores"])

    assert (score["name"], score["source"]) == ("resolved", "judge")
    assert score["value"] in (0, 1)
    assert score["reason"]
    assert resolved["input_tokens"] > 100
    assert resolved["cost_usd"] is None
    assert (cut_short["failures"], cut_short["output_tokens"]) == ({"bad_answer": 1}, 2)
    assert wrong_key["last_error"] == "HTTP 401 Unauthorized"
