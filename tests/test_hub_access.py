"""Private uploads, and what users are told when the Hub refuses them."""

import pytest
from huggingface_hub.errors import HfHubHTTPError

import hf_specprefill as sp
from hf_specprefill.compression import HeadSet
from hf_specprefill.compression.heads import _SHIPPED

GATED = {"X_Error_Code": "GatedRepo"}
BAD_TOKEN = {"X_Error_Message": "Invalid credentials in Authorization header"}
DOWNLOAD_REFUSALS = [
    ((401, GATED), "ask for access"),
    ((403, GATED), "ask for access"),
    ((401, {"X_Error_Code": "RepoNotFound"}), "If the repository is private"),
    ((401, BAD_TOKEN), "refused the token"),
    ((403, {}), "refused the token"),
]


@pytest.fixture
def saved(tmp_path):
    sp.SuffixDrafter().save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("make", [sp.SuffixDrafter, lambda: HeadSet.load(min(_SHIPPED.glob("*.json")))])
def test_a_private_upload_goes_only_to_a_private_repository(make, hub_server):
    hub_server.repos["team/open"] = []
    with pytest.raises(ValueError, match="team/open exists and is public, so nothing was uploaded"):
        make().push_to_hub("open", private=True)
    assert hub_server.repos["team/open"] == [] and not hub_server.blobs
    for _ in range(2):
        make().push_to_hub("team/closed", private=True)
    assert hub_server.private == {"team/closed"} and len(hub_server.repos["team/closed"]) == 2


def test_publish_private(hub_server, run, saved):
    run("publish", saved, "team/open")
    assert "is public" in run("publish", saved, "team/open", "--private", code=1).err
    assert len(hub_server.repos["team/open"]) == 1
    run("publish", saved, "team/closed", "--private")
    assert hub_server.private == {"team/closed"}


def test_nothing_is_uploaded_if_the_visibility_cannot_be_read(hub_server, run, saved):
    hub_server.repos["team/open"], hub_server.refusals["/api/models/team/open"] = [], (403, {})
    run("publish", saved, "team/open", "--private", code=1)
    assert hub_server.repos["team/open"] == [] and not hub_server.blobs


@pytest.mark.parametrize("path", ["/api/repos/create", "/preupload/", "/commit/"])
@pytest.mark.parametrize("refusal", [(401, {}), (401, BAD_TOKEN), (403, {})])
def test_a_refused_upload_says_what_to_do(path, refusal, hub_server, run, saved):
    hub_server.refusals[path] = refusal
    line = run("publish", saved, "team/head", code=1).err.splitlines()[-1]
    assert line.startswith("error: the Hub refused the upload to team/head: log in with `hf auth login`")
    with pytest.raises(HfHubHTTPError, match="a token that may write there"):
        sp.SuffixDrafter().push_to_hub("team/head")


@pytest.mark.parametrize(("refusal", "advice"), DOWNLOAD_REFUSALS)
def test_a_refused_download_says_what_to_do(refusal, advice, hub_server, model, run, tmp_path):
    hub_server.refusals["team/locked"] = refusal
    with pytest.raises(FileNotFoundError, match=f"team/locked.*{advice}"):
        sp.enable(model, "team/locked")
    for arguments in [("export", "team/locked", tmp_path / "out"), ("generate", "team/locked", "Hello")]:
        line = run(*arguments, code=1).err.splitlines()[-1]
        assert "team/locked" in line and advice in line and line.count("hf auth login") == 1


def test_a_wrong_revision_is_named(hub_server):
    sp.SuffixDrafter().push_to_hub("team/head")
    with pytest.raises(FileNotFoundError, match="team/head has no branch, tag or commit named v2"):
        sp.SuffixDrafter.from_pretrained("team/head", revision="v2")
