"""What a notebook shows of handles, queues and replay buffers."""

import html.parser

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict

import tdserve
from tdserve import _notebook
from tdserve._transport import _connection
from tests.support.processes import TIMEOUT, WITH_METRICS, Server

TAGS = {"div", "p", "strong", "code", "table", "thead", "tbody", "tr", "th", "td"}
HOSTILE = [
    "<script>alert(1)</script>",
    "</code></td></tr></table><img src=x onerror=alert(1)>",
    "\"'><style>*{display:none}</style><!--",
    "&lt;b&gt; &amp; &#60;",
    r"$\href{javascript:x}{y}$",
]


class Page(html.parser.HTMLParser):
    """Parses what an object shows, and checks that it has only our own tags, all of them closed."""

    def __init__(self, shown):
        super().__init__()
        self.html = shown._repr_html_()
        self.paragraphs, self.tables, self.codes, self._open = [], [], [], []
        self.feed(self.html)
        self.close()
        assert self._open == []

    @property
    def rows(self):
        return self.tables[0][1:]

    @property
    def keys(self):
        return [row[0] for row in self.rows]

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS
        assert set(attributes) <= {("style", "text-align: left"), ("style", "text-align: right")}
        self._open.append(tag)
        match tag:
            case "p":
                self.paragraphs.append("")
            case "code":
                self.codes.append("")
            case "table":
                self.tables.append([])
            case "tr":
                self.tables[-1].append([])
            case "td" | "th":
                self.tables[-1][-1].append("")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_comment(self, text):
        pytest.fail(f"a comment: {text}")

    def handle_data(self, text):
        text = text.replace("\xa0", " ")
        if "code" in self._open:
            self.codes[-1] += text
        if "p" in self._open:
            self.paragraphs[-1] += text
        else:
            self.tables[-1][-1][-1] += text


@pytest.fixture(scope="module")
def server():
    with Server("--device", "cpu", WITH_METRICS) as running:
        yield running


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A loaded machine may take longer than a notebook waits."""
    monkeypatch.setattr(_connection, "_GLANCE_SECONDS", TIMEOUT)
    monkeypatch.setattr(_notebook, "_MEASURING_SECONDS", TIMEOUT)


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.arange(n) for n in lengths], layout=torch.jagged)


def episodes():
    data = {
        "obs": {"camera": {"pixels": torch.zeros(4, 512, 512, dtype=torch.uint8)}, "none": {}},
        "tokens": jagged(1, 2, 3, 250),
        "next": {"reward": torch.zeros(4, 1), "action": jagged(1, 1, 1, 2)},
        "uid": ["a", "b", "c", "d"],
    }
    return TensorDict(data, batch_size=[4], names=["env"])


@pytest.mark.usefixtures("transport")
def test_a_handle_shows_its_keys_shapes_and_bytes_without_a_download(server, client):
    remote = client.put("episodes", episodes()).lock_()
    sent = server.sent_bytes()
    page = Page(remote)
    assert server.sent_bytes() - sent < 2048  # Less than the tokens alone.
    assert page.paragraphs == [
        "RemoteTensorDict episodes",
        f"batch size [4] · names ['env'] · 1.0 MiB on cpu · version {remote.version} · locked",
    ]
    assert page.tables == [
        [
            ["key", "shape", "type", "bytes"],
            ["obs", "[4]", "TensorDict", "1.0 MiB"],
            ["├─ camera", "[4]", "TensorDict", "1.0 MiB"],
            ["│  └─ pixels", "[4, 512, 512]", "uint8", "1.0 MiB"],
            ["└─ none", "[4]", "TensorDict", "0 B"],
            ["tokens", "[4, *]", "jagged int64", "2.0 KiB"],
            ["next", "[4]", "TensorDict", "56 B"],
            ["├─ reward", "[4, 1]", "float32", "16 B"],
            ["└─ action", "[4, *]", "jagged int64", "40 B"],
            ["uid", "[4]", "NonTensorStack", ""],
        ]
    ]
    remote.unlock_()


@pytest.mark.parametrize("is_appended", [False, True])
@pytest.mark.parametrize("index", [slice(0, 3), [2, 0, 1]])
def test_a_view_and_a_result_show_only_their_own_part(client, index, is_appended):
    data = TensorDict(tokens=jagged(1, 2, 3, 250), x=torch.ones(4), y=torch.ones(4), batch_size=[4])
    remote = client.put("parts", data)
    if is_appended:
        client.append("parts", data)
    view = remote.exclude("y")[index]
    for shown in view, view.snapshot():
        page = Page(shown)
        assert page.paragraphs[1].startswith("batch size [3] · 60 B on cpu")
        assert page.rows == [
            ["tokens", "[3, *]", "jagged int64", "48 B"],
            ["x", "[3]", "float32", "12 B"],
        ]


def test_a_lazy_stack_and_an_empty_tensordict(put):
    members = [TensorDict(x=torch.ones(n), inner={"y": torch.ones(2)}) for n in (1, 4)]
    assert Page(put(LazyStackedTensorDict(*members))).rows == [
        ["x", "[2, *]", "float32", "20 B"],
        ["inner", "[2]", "LazyStackedTensorDict", "16 B"],
        ["└─ y", "[2, 2]", "float32", "16 B"],
    ]
    page = Page(put({}))
    assert page.paragraphs[1].startswith("batch size [] · 0 B on cpu")
    assert page.tables == []


@pytest.mark.parametrize("text", HOSTILE)
def test_users_text_stays_text(client, text):
    data = TensorDict({text: {text: torch.ones(1)}}, batch_size=[1], names=[text])
    remote = client.put(text, data)
    page = Page(remote)
    assert page.codes[0] == text
    assert str([text]) in page.codes
    assert page.keys == [text, f"└─ {text}"]
    assert {*page.keys} <= {*page.codes}  # Where MathJax leaves them alone.

    client.delete(text)
    assert "NameNotFoundError" in Page(remote).codes[1]

    queue = client.queue(text, key=text, consumers=[text])
    queue.append({text: [1], "outer": {text: [2]}})
    page = Page(queue)
    assert page.codes.count(text) == 4
    assert str(("outer", text)) in page.codes
    client.delete(text)


def test_invisible_characters_are_spelled_out_and_long_text_is_cut(client):
    keys = ["two\nlines", "\u202eturned", " padded", "nul\0", "日本語", "k" * 80, "<" * 4096]
    page = Page(client.put("n" * 1000, dict.fromkeys(keys, 1)))
    assert page.codes[0] == "n" * 80 + "…"
    assert page.keys == [*map(repr, keys[:4]), "日本語", "k" * 80, "<" * 80 + "…"]


def test_a_huge_branch_is_cut_and_hides_neither_its_size_nor_its_neighbours(put):
    layers = {f"w{i}": torch.ones(256) for i in range(2048)}
    page = Page(put({"model": layers, "step": torch.ones(1), "optimizer": {"state": layers}}))
    shown = _notebook.MAX_ENTRIES - 3
    assert page.keys == [
        "model",
        *[f"├─ w{i}" for i in range(shown)],
        f"└─ … {2048 - shown:,} more",
        "step",
        "optimizer",
        "└─ … 1 more",
    ]
    assert page.rows[0][3] == page.rows[-2][3] == "2.0 MiB"
    assert Page(put(layers)).keys[_notebook.MAX_ENTRIES :] == ["… 1,948 more"]


def test_the_deepest_tree_is_shown(put):
    page = Page(put({("k",) * 64: torch.ones(1)}))
    assert page.rows[-1] == ["   " * 62 + "└─ k", "[1]", "float32", "4 B"]


def test_ragged_entries_past_the_limit_have_no_size(put):
    count = _notebook.MAX_MEASURED_ENTRIES
    page = Page(put({"all": {f"t{i}": jagged(1, 2) for i in range(count + 1)}}, batch_size=[2]))
    assert [row[3] for row in page.rows] == [f"≥ {24 * count} B", *["24 B"] * count, "?"]
    assert f"{24 * (count + 1)} B on cpu" in page.paragraphs[1]


def test_ragged_entries_have_no_size_once_the_time_is_up(put, monkeypatch):
    monkeypatch.setattr(_notebook, "_MEASURING_SECONDS", -1)
    page = Page(put({"tokens": jagged(1, 2), "x": torch.ones(2)}, batch_size=[2]))
    assert [row[3] for row in page.rows] == ["?", "8 B"]
    assert "32 B on cpu" in page.paragraphs[1]


def test_a_key_that_only_some_members_have_counts_only_in_the_total(put):
    members = [TensorDict(x=torch.ones(2), rare=torch.ones(100)), TensorDict(x=torch.ones(2))]
    page = Page(put(LazyStackedTensorDict(*members)))
    assert page.rows == [["x", "[2, 2]", "float32", "16 B"]]
    assert "416 B on cpu" in page.paragraphs[1]


@pytest.mark.usefixtures("transport")
def test_a_queue_shows_its_columns_and_consumers_and_its_work_is_a_handle(client):
    queue = client.queue("jobs", key="id", consumers=["score", "train"], max_rows=1000)
    queue.append({"id": [1, 2, 3], "tokens": [[1], [2, 3], [4]]})
    queue.update([2], {"reward": [0.5]})
    queue.finish()
    with queue.take(2, consumer="score", select=["tokens"]) as work:
        page = Page(queue)
        assert Page(work).paragraphs[0].startswith("Work ")
        assert ["tokens", "[2, *]", "jagged int64", "24 B"] in Page(work).rows
    assert page.paragraphs[0] == "Queue jobs"
    assert page.paragraphs[1].startswith("3 of 1,000 rows · key id · ")
    assert page.paragraphs[1].endswith(" held · finished")
    assert [row[:3] for row in page.rows] == [
        ["id", "[3]", "int64"],
        ["tokens", "[3, *]", "jagged int64"],
        ["reward", "[1]", "float32"],
    ]
    assert page.tables[1][1:] == [["score", "1", "2", "0"], ["train", "3", "0", "0"]]
    client.delete("jobs")


def test_a_wide_queue_is_cut(client):
    queue = client.queue("wide", key="c0")
    queue.append({f"c{i}": [1] for i in range(_notebook.MAX_ENTRIES + 5)})
    assert Page(queue).keys[_notebook.MAX_ENTRIES :] == ["… 5 more"]


def test_many_consumers_are_cut(client, monkeypatch):
    monkeypatch.setattr(_notebook, "MAX_ENTRIES", 2)
    queue = client.queue("crowded", key="id", consumers=list("abcde"))
    assert [row[0] for row in Page(queue).tables[-1][1:]] == ["a", "b", "… 3 more"]


@pytest.mark.usefixtures("transport")
def test_a_replay_buffer_also_shows_its_counts(client):
    replay = client.replay("buffer", max_rows=4)
    assert Page(replay).paragraphs[2] == "0 of 4 rows · 0 inserted · 0 sampled"
    replay.append({"step": torch.arange(6)})
    replay.sample(3)
    page = Page(replay)
    assert page.paragraphs[::2] == ["Replay buffer", "4 of 4 rows · 6 inserted · 3 sampled"]
    assert page.rows == [["step", "[4]", "int64", "32 B"]]
    assert len(Page(replay[:2]).paragraphs) == 2
    client.delete("buffer")


def test_a_released_result_a_bad_view_and_a_closed_client_show_their_errors(client, put):
    remote = put({"x": torch.ones(2)}, batch_size=[2])
    result = remote.snapshot()
    result.release()
    assert "has been released" in Page(result).paragraphs[1]
    assert Page(remote[7]).paragraphs[1].startswith("IndexError: ")
    client.close()
    assert "the client is closed" in Page(remote).paragraphs[1]


@pytest.mark.usefixtures("transport")
def test_a_silent_or_dead_server_shows_an_error_though_the_client_would_wait(monkeypatch):
    monkeypatch.setattr(_connection, "_GLANCE_SECONDS", 0.1)
    patient = {"timeout": 3600, "idle_timeout": 3600, "retry_for": 60}
    with Server("--device", "cpu") as server, tdserve.connect(server.address, **patient) as client:
        shown = [client.put("batch", {"x": 1}), client.queue("jobs", key="id")]
        with server.frozen():
            assert Page(shown[0]).paragraphs[1].startswith("DeadlineExceededError: ")
        server.kill()
        for each in shown:
            error = Page(each).paragraphs[1]
            assert error.startswith(("UnavailableError: ", "DeadlineExceededError: "))
