"""The real aiperf, against our server with the real SmolLM2."""

import json
import subprocess

from tests.integrations.namespace import setting
from tests.serve.client import command_line


def test_aiperf_measures_a_streamed_chat(tmp_path):
    with command_line(setting("folder"), "--name", "smol", "--context", 256) as (_, client):
        command = [setting("aiperf"), "profile", "-m", "smol", "--tokenizer", setting("tokenizer")]
        command += ["--url", f"http://127.0.0.1:{client.port}", "--endpoint-type", "chat", "--streaming"]
        command += ["--isl", "16", "--osl", "8", "--request-count", "8", "--concurrency", "4"]
        command += ["--extra-inputs", "ignore_eos:true", "--use-server-token-count"]
        subprocess.run(
            [*command, "--no-gpu-telemetry", "--no-server-metrics", "--ui-type", "none"], cwd=tmp_path, check=True
        )
        assert client.metric("engine_io_generated_tokens_total") == 64
    (report,) = tmp_path.rglob("profile_export_aiperf.json")
    figures = json.loads(report.read_text())
    assert (figures["request_count"]["avg"], figures["output_sequence_length"]["avg"]) == (8, 8)
    assert figures["time_to_first_token"]["avg"] > 0 and not figures.get("error_summary")
