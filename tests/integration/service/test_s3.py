"""A pool whose data is in a bucket of a real S3-compatible server."""

import pytest

from tests.support.puppet import PUPPET
from tests.support.s3 import BUCKET, S3Server
from tests.support.servers import Process, cluster, problem, wait_until

pytestmark = pytest.mark.soak

DATA = f"{BUCKET}/data"


def test_a_pool_on_s3_mends_backs_up_and_outlasts_an_outage(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with S3Server(tmp_path / "s3") as s3, cluster(tmp_path) as pool:
        options = {"data": f"s3://{DATA}", "env": s3.environment}
        server = pool.api(**options)
        pool.worker("--idle-seconds=0", models=[PUPPET], **options)
        session, deleted = server.wait_ready().create(), server.create()
        last = server.act(session, keys="w", seconds=5)["step_id"]
        url = f"/sessions/{session}/video.mp4"
        video, frame = server.get(url).content, server.frame(session)
        assert server.frame(server.post(f"/sessions/{session}/fork")["id"]) == frame

        wait_until(lambda: s3.files.exists(f"{DATA}/blobs/steps-{session}"), "the archive")
        s3.files.pipe_file(f"{DATA}/blobs/{session}/step-{last}", b"")
        s3.files.rm(s3.files.glob(f"{DATA}/blobs/{session}/[0-9a-f]*-{last}"))
        assert server.get(url).content == video

        def run(*arguments):
            command = Process(tmp_path, *arguments, f"--redis={pool.redis.url}", **options)
            assert command.process.wait() == 0, command.log.read_text()

        assert server.frame(session) == frame
        run("backup", f"s3://{BUCKET}/backup")

        s3.kill()
        server.wait_unready("data", "unavailable", "--data")
        assert server.session(session)["step"] == 20
        assert problem(server.http.get(url)) == (503, "data_unavailable")
        refused = server.http.post(f"/sessions/{session}/act", json={"keys": "w"})
        assert problem(refused) == (503, "data_unavailable")
        assert server.http.delete(f"/sessions/{deleted}").status_code == 204

        s3.start()
        wait_until(lambda: server.http.get("/readyz").is_success, "readiness")
        assert server.act(session, keys="w")["step"] == 21
        for view in server.get("/sessions").json()["sessions"]:
            server.http.delete(f"/sessions/{view['id']}")
        wait_until(lambda: not s3.files.find(f"{DATA}/blobs"), "the bucket to empty")

        run("restore", f"s3://{BUCKET}/backup")
        assert (server.get(url).content, server.frame(session)) == (video, frame)
