"""Fetching backbones, from a local server that answers as huggingface.co does."""

import hashlib
import http.server
import threading

import pytest
import timm
import torch
from detectron2.modeling import build_backbone
from huggingface_hub import constants
from safetensors.torch import save

from geco import Segmenter, train
from geco.config import CONFIG_DIR, load_config
from geco.errors import GeCoError
from geco.modeling.backbones.weights import PINNED_REVISIONS
from model_builders import make_micro_config

SMALL, BASE = (f"vit_{size}_patch14_dinov2.lvd142m" for size in ("small", "base"))
UNPINNED = "vit_tiny_patch16_224.augreg_in21k"


def serialize_weights(name, seed):
    torch.manual_seed(seed)
    return save(timm.create_model(name, num_classes=0, embed_dim=32, depth=4, num_heads=2).state_dict())


class HubHandler(http.server.BaseHTTPRequestHandler):
    """`main` holds a later upload than any commit that is requested by its hash."""

    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        self.server.requests.append(self.path)
        _, _, name, _, revision, _ = self.path.split("/")
        self.content = serialize_weights(name, self.server.upload_count if revision == "main" else 0)
        digest = hashlib.sha1(self.content).hexdigest()
        self.send_response(200)
        self.send_header("X-Repo-Commit", digest if revision == "main" else revision)
        self.send_header("ETag", digest)
        self.send_header("Content-Length", str(len(self.content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests, server.upload_count = [], 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        yield server
        server.shutdown()


def make_config(name, **overrides):
    return make_micro_config(MODEL__VIT__NAME=name, MODEL__VIT__PRETRAINED=True, **overrides)


@pytest.mark.parametrize("name", [SMALL, UNPINNED])
def test_cached_backbone_needs_no_request(hub, name):
    first = build_backbone(make_config(name))
    assert hub.requests
    hub.requests.clear()
    assert torch.equal(build_backbone(make_config(name)).checksum, first.checksum)
    assert not hub.requests


def test_two_backbones_download_with_a_very_large_timeout(hub):
    constants.HF_HUB_ETAG_TIMEOUT = 1_500_000_000
    for name in (SMALL, BASE):
        build_backbone(make_config(name))
    assert {path.split("/")[2] for path in hub.requests} == {SMALL, BASE}


def test_new_upload_does_not_change_a_pinned_backbone(hub, tmp_path):
    expected = build_backbone(make_config(SMALL)).checksum
    hub.upload_count, constants.HF_HUB_CACHE = 1, str(tmp_path / "empty")
    assert torch.equal(build_backbone(make_config(SMALL)).checksum, expected)


def test_every_shipped_dinov2_is_pinned():
    paths = [path for path in CONFIG_DIR.rglob("*.yaml") if path.parent.name != "studies"]
    names = {load_config(path).MODEL.VIT.NAME for path in paths}
    assert {f"timm/{name}" for name in names if "dinov2" in name} == PINNED_REVISIONS.keys()


def test_failed_download_names_the_remedy(hub):
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(GeCoError, match=f"Could not download.*timm/{SMALL}.*MODEL.VIT.WEIGHTS"):
        build_backbone(make_config(SMALL))


def test_run_reads_its_backbone_once_and_never_modifies_it(tmp_path):
    """The file is deleted in the first step. Each periodic evaluation merges adapters into the weights."""
    from run_builders import call_before_step, write_blocks_dataset

    file, data = tmp_path / "model.safetensors", write_blocks_dataset(tmp_path / "data", count=3)
    file.write_bytes(serialize_weights(UNPINNED, 0))
    settings = {"DATASETS__TRAIN": [data], "DATASETS__TEST": [data], "TEST__EVAL_PERIOD": 2}
    cfg = make_config(UNPINNED, MODEL__VIT__WEIGHTS=file, OUTPUT_DIR=tmp_path / "run", **settings)
    with call_before_step(1, lambda _: file.unlink()):
        trained = train(cfg)
    file.write_bytes(serialize_weights(UNPINNED, 0))
    image = tmp_path / "data/images/0.png"
    expected = Segmenter.load(tmp_path / "run/model_final.pth", "cpu")(image).anomaly
    torch.testing.assert_close(trained(image).anomaly, expected, rtol=0, atol=0)
