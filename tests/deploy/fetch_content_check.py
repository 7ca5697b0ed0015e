"""The SDK, built anew as part of another project. `./run test-fetch-content` runs it."""

from tests.support.outside_project import build_and_run, configure, fetching_from


def test_fetch_content_builds_the_client_alone(cpu_server, tmp_path):
    configure(tmp_path / "app", fetching_from(tmp_path / "repository"), cpu_server.address)
    assert build_and_run(tmp_path / "app") == "4\n"
    built = {library.name for library in (tmp_path / "app").rglob("libtdserve_*")}
    assert built == {"libtdserve_core.a", "libtdserve_proto.a", "libtdserve_client.a"}
