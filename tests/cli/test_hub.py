"""`--push-to-hub` against a stand-in on loopback.

Every test here has it, and can connect to nothing else.
"""

import base64
import hashlib
import json
import shlex
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

import jaxoff
from jaxoff.cli.hub import Repo
from tests.formats.test_adapter_base import save
from tests.formats.test_gguf import model_of
from tests.tiny import EXHAUSTIVE, TOKENS, assert_same_leaves, rounded

TOKEN = "hf_made_up"


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.blobs = {}, {}, {}
        self.role, self.refuses_commits = "write", False
        self.commits = []  # the names that each has added


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content = self.route(
            self.server, self.path.partition("?")[0].strip("/").split("/"), body
        )
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_header("Content-Length", str(len(data)))
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, hub, path, body):
        if path[0] == "blobs":
            hub.blobs[path[1]] = body
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        match path:
            case ["api", "whoami-v2"]:
                return 200, {
                    "name": "me",
                    "orgs": [{"name": "Lab"}],
                    "auth": {"accessToken": {"role": hub.role}},
                }
            case ["api", "validate-yaml"]:
                return 200, {}
            case ["api", "repos", "create"]:
                request = json.loads(body)
                status = (
                    409
                    if (name := f"{request['organization']}/{request['name']}") in hub.repos
                    else 200
                )
                hub.repos.setdefault(name, {})
                hub.private.setdefault(
                    name, request.get("private") or request.get("visibility") == "private"
                )
                return status, {"url": f"{hub.url}/{name}"}
            case ["api", "models", owner, name, *rest] if f"{owner}/{name}" in hub.repos:
                return self.route_in_repo(hub, f"{owner}/{name}", rest[:1], body)
            case [owner, name, "resolve", _, file]:
                return 200, hub.repos[f"{owner}/{name}"][file]
            case [_, _, "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                links = (
                    {"actions": {"upload": {"href": f"{hub.url}/blobs/{each['oid']}"}}}
                    for each in objects
                )
                return 200, {
                    "objects": [each | link for each, link in zip(objects, links, strict=True)]
                }
        return 404, {"error": "Not found"}

    def route_in_repo(self, hub, name, action, body):
        files = hub.repos[name]
        if not action:
            return 200, {"id": name, "siblings": [{"rfilename": path} for path in files]}
        if action == ["preupload"]:
            paths = (each["path"] for each in json.loads(body)["files"])
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return 200, {
                "files": [
                    {"path": path, "uploadMode": modes[path], "shouldIgnore": False}
                    for path in modes
                ]
            }
        if hub.refuses_commits:
            return 403, {"error": "Storage limit reached"}
        before = dict(files)
        for line in map(json.loads, body.splitlines()):
            match line["key"], line["value"]:
                case "file", value:
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile", value:
                    files[value["path"]] = hub.blobs[value["oid"]]
                case "deletedFile", value:
                    del files[value["path"]]
        hub.commits.append([path for path in files if files[path] is not before.get(path)])
        return 200, {"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path_factory):
    server, home = StandIn(), tmp_path_factory.mktemp("hub")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "*")
    for name in ("HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    # The library has read its environment already. Xet is off, since its sockets are not Python's.
    read = {"ENDPOINT": server.url, "HF_TOKEN_PATH": str(home / "token"), "HF_HUB_OFFLINE": False}
    read["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in (
        read | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
    ).items():
        monkeypatch.setattr(constants, name, value)
    resolve, strays = socket.getaddrinfo, []

    def resolve_only_the_stand_in(host, port, *more, **options):
        if (host, port) != server.server_address:
            strays.append((host, port))
            raise OSError(f"{host}:{port} is not the stand-in.")
        return resolve(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_the_stand_in)
    yield server
    server.shutdown()
    server.server_close()
    assert not strays


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


@pytest.mark.filterwarnings("ignore::jaxoff.JaxoffWarning")
def test_only_the_exports_files_go_up_to_a_private_repository(run, hub, tmp_path, folder_of, llama):
    out = tmp_path / "out"
    (out / "data").mkdir(parents=True)
    mine = (
        "notes.txt",
        ".env",
        "NOTICE-internal.txt",
        "README.md",
        "train.py",
        "data/rows.json",
        "old.safetensors",
    )
    for name in mine:
        (out / name).write_text("private")
    job = ("quantize", folder_of("llama"), out, "--method", "rtn", "--overwrite")
    code, printed, log = run(*job, "--push-to-hub", "tiny", "--json", "--quiet")
    assert (code, json.loads(printed)["url"], hub.private) == (
        0,
        f"{hub.url}/me/tiny",
        {"me/tiny": True},
    ), log
    assert hub.repos["me/tiny"] == {
        name: data for name, data in files_in(out).items() if data != b"private"
    }
    assert list(files_in(out).values()).count(b"private") == len(mine)
    assert_same_leaves(jaxoff.load(out), rounded(llama))


@pytest.mark.parametrize(
    ("name", "token", "role", "message"),
    [
        ("a/b/c", TOKEN, "write", "expected OWNER/NAME"),
        ("me/tiny", "", "write", "hf auth login"),
        ("me/tiny", "hf_expired", "write", "did not confirm the token"),
        ("me/tiny", TOKEN, "read", "may only read"),
        ("you/tiny", TOKEN, "write", "expected an owner that the token has: me, Lab"),
        ("Lab/taken", TOKEN, "write", "already holds a model"),
    ],
)
def test_what_can_be_checked_is_refused_before_the_model_is_opened(
    run, hub, tmp_path, monkeypatch, name, token, role, message
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.role, hub.repos["Lab/taken"] = role, {"model.safetensors": b"old"}
    for command in ("quantize", "export", "tune", "finetune", "lora-ga"):
        code, printed, log = run(
            command, tmp_path / "absent", tmp_path / "out", "--push-to-hub", name
        )
        assert (code, printed, log.count("\n"), message in log, "hf_" in log) == (
            2,
            "",
            1,
            True,
            False,
        ), log
    assert hub.repos == {"Lab/taken": {"model.safetensors": b"old"}}


def test_overwrite_removes_the_older_model_and_nothing_else(run, hub, tmp_path, folder_of):
    older = (
        "model.safetensors.index.json",
        "model-00001-of-00002.safetensors",
        "adapter_config.json",
        "config.json",
    )
    others = dict.fromkeys((".gitattributes", "results.json", "small/model.gguf"), b"kept")
    hub.repos["Lab/tiny"] = dict.fromkeys(older, b"old") | others
    code, printed, _ = run(
        "export", folder_of("llama"), tmp_path, "--push-to-hub", "Lab/tiny", "--overwrite"
    )
    assert (code, printed.splitlines()[-1].split()) == (0, ["pushed", f"{hub.url}/Lab/tiny"])
    assert hub.repos["Lab/tiny"] == files_in(tmp_path) | others


def test_a_failed_upload_keeps_the_export_and_its_remedy_works(
    run, hub, tmp_path, folder_of, llama
):
    from huggingface_hub.cli.hf import app

    hub.refuses_commits, out = True, tmp_path / "my model"
    out.mkdir()
    (out / "notes.txt").write_text("private")
    code, printed, log = run(
        "export", folder_of("llama"), out, "--push-to-hub", "me/tiny", "--overwrite", "--json"
    )
    assert (code, json.loads(printed)["url"], "Storage limit reached" in log) == (2, None, True)
    assert_same_leaves(jaxoff.load(out), llama)

    hub.refuses_commits = False
    program, *arguments = shlex.split(log.rpartition("To try again: ")[2])
    app(arguments, prog_name=program, standalone_mode=False)
    assert hub.repos["me/tiny"] | {"notes.txt": b"private"} == files_in(out)
    assert "notes.txt" not in hub.repos["me/tiny"]


@pytest.mark.parametrize("format", ["gptq", pytest.param("flax", marks=EXHAUSTIVE)])
def test_every_file_of_a_format_goes_up(run, hub, tmp_path, folder_of, format):
    source = shutil.copytree(folder_of("gpt2"), tmp_path / "source")
    (source / "LICENSE").write_text("terms")
    flags = ("--method", "rtn", "--format", format, "--push-to-hub", "me/tiny")
    assert run("quantize", source, tmp_path / "out", *flags)[0] == 0
    assert hub.repos["me/tiny"] == files_in(tmp_path / "out")
    assert hub.repos["me/tiny"]["LICENSE"] == b"terms"


def assert_adapter_is_up(hub, out):
    """It is as in `out`, but for the path of its base."""
    pushed = dict(hub.repos["me/tiny"])
    assert not [name for name in pushed if str(out.parents[1]).encode() in pushed[name]]
    local = files_in(out)
    local.pop("adapter_config.json.published", None)
    config = json.loads(local.pop("adapter_config.json"))
    config["base_model_name_or_path"] = f"./{Path(config['base_model_name_or_path']).name}"
    assert json.loads(pushed.pop("adapter_config.json")) == config
    assert pushed == local


def test_an_adapter_goes_up_without_its_bases_path_also_on_a_retry(hub, tmp_path, llama):
    from huggingface_hub.cli.hf import app

    out = save(llama, tmp_path / "out")
    Repo("me/tiny", ()).push(out, [])
    assert_adapter_is_up(hub, out)
    hub.repos.clear()
    hub.refuses_commits = True
    with pytest.raises(jaxoff.JaxoffError, match="To try again") as failure:
        Repo("me/tiny", ()).push(out, [])
    hub.refuses_commits = False
    for command in str(failure.value).rpartition("To try again: ")[2].split(" && "):
        program, *arguments = shlex.split(command)
        app(arguments, prog_name=program, standalone_mode=False)
    assert_adapter_is_up(hub, out)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_lora_ga_goes_up_with_its_base(run, hub, tmp_path, folder_of):
    np.save(tmp_path / "tokens.npy", TOKENS)
    flags = (
        "--data",
        tmp_path / "tokens.npy",
        "--rank",
        2,
        "--push-to-hub",
        "me/tiny",
        "--json",
        "--quiet",
    )
    code, printed, log = run("lora-ga", folder_of("llama"), tmp_path / "out", *flags)
    assert (code, len(json.loads(printed)["layers"]), log) == (0, 14, "")
    assert_adapter_is_up(hub, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_finetune_reads_its_table_and_its_adapter_goes_up(run, hub, tmp_path, folder_of):
    np.save(tmp_path / "tokens.npy", TOKENS)
    (tmp_path / "run.toml").write_text(
        "[finetuning]\nrank = 2\nsteps = 9\ntargets = ['q_proj', 'v_proj']"
    )
    flags = (
        "--data",
        tmp_path / "tokens.npy",
        "--config",
        tmp_path / "run.toml",
        "--steps",
        2,
        "--json",
        "--quiet",
    )
    code, printed, log = run(
        "finetune", folder_of("llama"), tmp_path / "out", *flags, "--push-to-hub", "me/tiny"
    )
    record = json.loads(printed)
    assert (code, log, record["rank"], len(record["layers"]), len(record["losses"])) == (
        0,
        "",
        2,
        4,
        2,
    )
    assert_adapter_is_up(hub, tmp_path / "out")


@pytest.fixture
def plain_gguf(tmp_path):
    return jaxoff.export(model_of(), tmp_path / "Tiny-F32.gguf")


def recipes(*names):
    return [word for name in names for word in ("--recipe", name)]


def test_each_size_of_a_ladder_goes_up_once_when_it_is_ready(run, hub, tmp_path, plain_gguf):
    def weights_by_commit():
        return [[name for name in commit if name.endswith(".gguf")] for commit in hub.commits]

    out = tmp_path / "out"
    job = "quantize", plain_gguf, out, "--method", "rtn", "--push-to-hub", "tiny"
    assert run(*job, *recipes("Q8_0", "Q4_0"))[0] == 0
    assert weights_by_commit() == [["Tiny-Q4_0.gguf"], ["Tiny-Q8_0.gguf"]]
    hub.repos["me/tiny"]["theirs.gguf"] = b"theirs"
    assert run(*job, *recipes("IQ4_NL"))[0] == 0
    assert hub.repos["me/tiny"] == files_in(out) | {"theirs.gguf": b"theirs"}
    assert len(list(out.glob("*.gguf"))) == 3

    other = "quantize", plain_gguf, tmp_path / "other", "--method", "rtn", "--push-to-hub", "tiny"
    code, _, log = run(*other, *recipes("Q4_0", "Q6_K"))
    assert code == 2 and "already holds a model" in log
    assert run(*other, *recipes("Q4_0", "Q6_K"), "--overwrite")[0] == 0
    assert hub.repos["me/tiny"] == files_in(tmp_path / "other") | {"theirs.gguf": b"theirs"}
    assert run(*other, *recipes("Q8_0"), "--seed", 1, "--overwrite")[0] == 0
    assert [x for x in hub.repos["me/tiny"] if x.endswith("_0.gguf")] == ["Tiny-Q8_0.gguf"]


def test_a_ladder_of_folders_goes_up_and_on(run, hub, tmp_path, plain_gguf):
    def push(out, *flags):
        settings = "--method", "rtn", "--format", "mlx", "--push-to-hub", "tiny"
        return run("quantize", plain_gguf, tmp_path / out, *settings, *flags)[0]

    def written(out):
        paths = (path for path in (tmp_path / out).rglob("*") if path.is_file())
        return {path.relative_to(tmp_path / out).as_posix(): path.read_bytes() for path in paths}

    assert push("out", "--bits", 4, "--bits", 8) == push("out", "--bits", 6) == 0
    assert hub.repos["me/tiny"] == written("out")
    assert "Tiny-6bit/model.safetensors" in hub.repos["me/tiny"]
    assert push("other", "--bits", 3, "--bits", 4) == 2
    assert push("other", "--bits", 3, "--bits", 4, "--overwrite") == 0
    assert hub.repos["me/tiny"] == written("other")


def test_a_failed_upload_does_not_stop_a_ladder(run, hub, tmp_path, plain_gguf):
    hub.refuses_commits = True
    job = "quantize", plain_gguf, tmp_path / "out", "--method", "rtn", *recipes("Q4_0", "Q8_0")
    code, printed, log = run(*job, "--push-to-hub", "tiny")
    assert code == 2 and "Tiny-Q8_0.gguf" in printed and "To try again" in log
    hub.refuses_commits = False
    assert run(*job, "--push-to-hub", "tiny")[0] == 0
    assert hub.repos["me/tiny"] == files_in(tmp_path / "out")


@pytest.mark.parametrize("sizes", [recipes("Q4_0"), recipes("Q8_0", "Q4_0")])
def test_past_max_kl_the_model_is_written_and_nothing_is_pushed(
    run, hub, tmp_path, plain_gguf, sizes
):
    np.save(data := tmp_path / "tokens.npy", TOKENS)
    out = tmp_path / "out"
    job = "quantize", plain_gguf, out, "--method", "rtn", *sizes, "--push-to-hub", "tiny", "--json"
    code, _, log = run(*job, "--max-kl", "0.001")
    assert code == 2 and "needs samples" in log and not out.exists()
    code, printed, log = run(*job, "--max-kl", "0.001", "--data", data)
    assert code == 1 and log.count("has a KL of") == 1
    assert json.loads(printed)["url"] is None and not hub.repos and list(out.glob("*.gguf"))
    assert run(*job, "--max-kl", "1", "--data", data, "--overwrite")[0] == 0
    assert hub.repos["me/tiny"] == files_in(out)
