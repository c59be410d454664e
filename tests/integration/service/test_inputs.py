"""Whatever is sent, the answer is a world or a 4xx that names the cause."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.puppet import PUPPET
from tests.support.servers import PHOTO, problem, serve
from worldengine.io.scene import open_scene

JPEG = PHOTO.read_bytes()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("inputs"), models=[PUPPET]) as server:
        yield server


@pytest.fixture(scope="module")
def session(server):
    return server.create()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def png(mode, size):
    buffer = io.BytesIO()
    Image.new(mode, size).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("files", "fields", "status", "cause"),
    [
        (lambda: {"photo": JPEG}, {}, 422, "photo"),
        (dict, {}, 422, "image"),
        (dict, {"prompt": "a lake"}, 422, "photo"),
        (lambda: {"image": b""}, {}, 422, "photo"),
        (lambda: {"image": b"Dear reader"}, {}, 422, "photo"),
        (lambda: {"image": JPEG[: len(JPEG) // 2]}, {}, 422, "truncated"),
        (lambda: {"image": JPEG + bytes(50_000_000)}, {}, 413, "50 MB"),
        (lambda: {"image": png("1", (12_000, 11_000))}, {}, 413, "megapixels"),
        (lambda: {"image": JPEG, "depth": npy(np.ones((9, 9)))}, {}, 422, "depth"),
        (lambda: {"image": JPEG, "depth": b""}, {}, 422, "depth map is an empty file"),
        (lambda: {"image": JPEG}, {"intrinsics": "1,2,3"}, 422, "intrinsics"),
        (lambda: {"image": JPEG}, {"model": "../other"}, 422, "puppet"),
        (lambda: {"image": JPEG}, {"seed": "-1"}, 422, "seed"),
        (lambda: {"image": JPEG}, {"prompt": "x" * 4001}, 422, "prompt"),
        (dict, {"image": "a URL or a path"}, 422, "as a file"),
    ],
)
def test_a_bad_upload_is_named_and_leaves_nothing(server, files, fields, status, cause):
    before = server.get("/sessions").json(), set(server.data.glob("blobs/*"))
    response = server.http.post("/sessions", files=files(), data=fields)
    assert problem(response)[0] == status
    assert cause in response.json()["detail"]
    assert (server.get("/sessions").json(), set(server.data.glob("blobs/*"))) == before


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"keys": "wx"}, "Unknown key 'x'"),
        ({}, "exactly one action"),
        ({"keys": "w", "move": [0, 0, 1]}, "exactly one action"),
        ({"move": [0, 0, 1], "seconds": 0}, "seconds"),
        ({"keys": "w", "second": 2}, "second: No such field"),
        ({"move": [0, 1]}, "too few numbers"),
        ({"keys": "w", "seconds": 121}, "seconds"),
        ({"keys": "w", "prompt": "\ud800"}, "prompt"),
        ({"move": [0, 0, float("inf")]}, "finite"),
        ({"poses": [np.full((4, 4), np.nan).tolist()]}, "finite"),
        ({"poses": [np.diag([2, 2, 2, 1]).tolist()]}, "not rigid"),
        ({"poses": [np.eye(4).tolist()] * 2001}, "2000"),
        ("{keys: w}", "not JSON"),
        ("[" * 50_000, "read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_act_is_named_and_changes_nothing(server, session, body, cause):
    response = server.http.post(
        f"/sessions/{session}/act",
        content=body if isinstance(body, str) else json.dumps(body),
        headers={"Content-Type": "application/json"},
    )
    assert problem(response) == (422, "invalid_input")
    assert cause in response.json()["detail"]
    assert server.session(session)["step"] == 0


def test_json_sent_as_a_form_is_explained(server, session):
    response = server.http.post(f"/sessions/{session}/act", content='{"keys": "w"}')
    assert "Content-Type" in response.json()["detail"]


@pytest.mark.parametrize("wrap", [bytes, lambda data: iter([data])], ids=["sized", "chunked"])
def test_an_oversized_body_is_refused(server, session, wrap):
    response = server.http.post(f"/sessions/{session}/act", content=wrap(b" " * 4_000_001))
    assert problem(response) == (413, "too_large")


def test_real_files_open_as_in_the_library(server, real_data):
    paths = [*(real_data / "image-forms").iterdir(), *(real_data / "photos").glob("*.jpg")]
    for path in paths:
        shown = Image.open(io.BytesIO(server.frame(server.create(path))))
        assert np.array_equal(shown, open_scene(path, (PUPPET.width, PUPPET.height)).image), path


def test_location_tags_are_never_stored(server, tmp_path):
    tags = Image.Exif()
    tags.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "SECRET-PLACE"
    Image.open(PHOTO).save(tmp_path / "tagged.jpg", exif=tags)
    assert b"SECRET-PLACE" in (tmp_path / "tagged.jpg").read_bytes()
    server.create(tmp_path / "tagged.jpg")
    stored = [path.read_bytes() for path in server.data.rglob("*") if path.is_file()]
    assert stored
    assert not any(b"SECRET-PLACE" in data for data in stored)


def test_every_sample_starts_a_world(server, tmp_path):
    for sample in server.get("/samples").json()["samples"]:
        (tmp_path / "photo").write_bytes(server.get(sample["image_url"]).content)
        depth = sample["depth_url"] and server.get(sample["depth_url"]).content
        session = server.create(tmp_path / "photo", depth, intrinsics=sample["intrinsics"] or "")
        assert (server.session(session)["depth_source"] == "given") == bool(depth)


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(server, tmp_path):
    session = server.create()
    act = server.act(session, keys="w")
    # Real ids, or nearly every call would stop at a 404.
    known = {"path.id": session, "path.step": act["step_id"], "path.act": act["id"]}
    lines = (f'"{name}" = "{value}"' for name, value in known.items())
    (tmp_path / "schemathesis.toml").write_text("\n".join(["[parameters]", *lines]))
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("st"), "run", f"{server.url}/openapi.json"]
    command += ["--checks", checks, "--max-examples=15", "--seed=1", "--request-timeout=120"]
    command += ["--phases=examples,coverage,fuzzing", "--suppress-health-check=all"]
    for selection in ("--exclude-operation-id", "--include-operation-id"):
        run = subprocess.run(
            [*command, selection, "delete_session"], cwd=tmp_path, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout
    acts = {"route": "/sessions/{id}/act", "status": "200"}
    assert server.metric("worldengine_http_request_seconds_count", **acts) > 5
