"""Judges `schema --backend --model` with the real yaml-language-server, its schema store switched off.

    npm install yaml-language-server
    python benchmarks/editor.py node_modules/.bin/yaml-language-server

For that schema and the plain one, it prints which of editor_cases.yaml are flagged, and tries completion and
hover.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = {"validate": True, "completion": True, "hover": True, "schemaStore": {"enable": False}}
SETTINGS["kubernetesCRDStore"] = {"enable": False}
INPUT = "profiles:\n  - input_sets:\n      - - "
# `|` is the cursor.
COMPLETIONS = {
    "backend: |": "openvino",
    "backend_options:\n  |": "intra_op_num_threads",
    "backend_options:\n  graph_optimization_level: |": "ORT_ENABLE_ALL",
    "backend_options:\n  providers:\n    - |": "CUDAExecutionProvider",
    "profiles:\n  - backend_options:\n      |": "intra_op_num_threads",
    "devices:\n  - |": "cuda:0",
    "devices: [|]": "cuda:0",
    "precision:\n  |": "keep_fp32",
    "precision:\n  compute: |": "bfloat16",
    "fusion:\n  blocklist:\n    - |": "aten::gelu",
    "fusion:\n  blocklist:\n    - aten::ge|": "aten::gelu",
    "fusion:\n  blocklist: [|]": "aten::gelu",
    "fusion:\n  blocklist:\n    - op: |": "aten::gelu",
    "fusion:\n  blocklist:\n    - module: |": "layers.*.mlp",
    "precision:\n  keep_fp32:\n    - module_class: |": "LayerNorm",
    INPUT + "name: |": "input_ids",
    INPUT + "shape: [|]": "batch",
    "padding:\n  mask: |": "input_ids",
    "verify:\n  outputs:\n    - |": "output_0",
    "axes:\n  |": "batch",
}
HOVERS = {
    "backend: onnx|runtime": "Runs on",
    "backend_options:\n  intra_op|_num_threads: 1": "hread",
    "devices: [c|pu]": "The CPU",
    "fusion:\n  blocklist: [aten::ge|lu]": "in the model",
    "fusion:\n  blocklist:\n    - module: layers.0.m|lp": "operators",
    INPUT + "name: input|_ids": "int64",
    "precision:\n  com|pute: float16": "compute in",
}


class Server:
    """Speaks the Language Server Protocol, one request at a time."""

    def __init__(self, command, folder):
        self.process = subprocess.Popen([command, "--stdio"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.folder, self.count = folder, 0
        capabilities = {"workspace": {"configuration": True}}
        self.ask("initialize", {"processId": None, "rootUri": folder.as_uri(), "capabilities": capabilities})
        self.send(method="initialized", params={})

    def send(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def wait_for(self, is_wanted):
        while True:
            headers = b"".join(iter(lambda: self.process.stdout.readline().strip(), b""))
            message = json.loads(self.process.stdout.read(int(re.search(rb"Length: (\d+)", headers)[1])))
            if "id" in message and "method" in message:
                asked = message.get("params", {}).get("items", ())
                self.send(
                    id=message["id"], result=[SETTINGS if e["section"] == "yaml" else {} for e in asked]
                )
            elif is_wanted(message):
                return message

    def ask(self, method, params):
        self.count += 1
        self.send(id=self.count, method=method, params=params)
        return self.wait_for(lambda message: message.get("id") == self.count)["result"]

    def open(self, text, schema):
        """Returns the document's URI, and the messages of its diagnostics."""
        self.count += 1
        uri = (self.folder / f"{self.count}.yaml").as_uri()
        document = {"uri": uri, "languageId": "yaml", "version": 1, "text": whole(text, schema)}
        self.send(method="textDocument/didOpen", params={"textDocument": document})
        found = self.wait_for(lambda message: message.get("params", {}).get("uri") == uri)
        return uri, [each["message"] for each in found["params"]["diagnostics"]]

    def at_cursor(self, method, text, schema):
        lines = whole(text, schema).partition("|")[0].split("\n")
        uri, _ = self.open(text.replace("|", ""), schema)
        position = {"line": len(lines) - 1, "character": len(lines[-1])}
        return self.ask(f"textDocument/{method}", {"textDocument": {"uri": uri}, "position": position})


def whole(text, schema):
    backend = "" if re.search("^backend:", text, re.MULTILINE) else "backend: onnxruntime\n"
    return f"# yaml-language-server: $schema={schema}\n{backend}{text}\n"


def judge(server, schema):
    cases = yaml.safe_load((ROOT / "benchmarks/editor_cases.yaml").read_text())
    for kind, texts in cases.items():
        found = {text: server.open(text, schema)[1] for text in texts}
        print(f"{schema}: {sum(map(bool, found.values()))} of {len(texts)} {kind} flagged")
        for text, messages in found.items():
            if messages or kind == "mistakes":
                print(f"  {text!r}: {' / '.join(messages)[:150] or 'NOT FLAGGED'}")
    tries = {
        "completion": (COMPLETIONS, lambda got: [each["label"].strip('"') for each in got["items"]]),
        "hover": (HOVERS, lambda got: got["contents"]["value"]),
    }
    for method, (expected, read) in tries.items():
        answers = {text: server.at_cursor(method, text, schema) for text in expected}
        missed = [text for text, got in answers.items() if not got or expected[text] not in read(got)]
        print(f"{schema}: {method} works at {len(expected) - len(missed)} of {len(expected)} places")
        for text in missed:
            print(f"  not at {text!r}")


def main(command):
    with tempfile.TemporaryDirectory() as name:
        folder, program = Path(name), [sys.executable, "-m", "compilespec"]
        model = ROOT / "examples/model.pt2"
        subprocess.run([*program, "init", model, "-o", folder / "spec.yaml", "--schema"], check=True)
        (folder / "plain.schema.json").write_bytes(subprocess.check_output([*program, "schema"]))
        server = Server(command, folder)
        try:
            for schema in ("spec.schema.json", "plain.schema.json"):
                judge(server, schema)
        finally:
            server.process.kill()


if __name__ == "__main__":
    main(sys.argv[1])
