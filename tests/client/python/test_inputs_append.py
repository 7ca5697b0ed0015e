"""What one append accepts, the next accepts too, whatever the lengths of its lists."""

import uuid

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, TensorDict, lazy_stack, tensorclass

import tdserve
from tests.support.values import as_lists, assert_same, jagged

ASK = {"role": "user", "content": "hi"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}


@tensorclass
class Step:
    reward: torch.Tensor
    error: str | None = None


@pytest.fixture
def appended(client):
    """Appends the batches to a new name."""

    def append_all(*batches):
        name = uuid.uuid4().hex
        for batch in batches:
            client.append(name, batch)
        return client[name]

    return append_all


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "batches",
    [
        ([[1, 2], [3, 4]], [[5], [6, 7, 8]]),
        ([[1, 2]], [[3]]),
        ([[], []], [[1], [2, 3]]),
        ([], ["a"]),
        ([[]], [["a"]]),
        ([torch.tensor([16777217]), torch.tensor([])], [[2]]),
        ([[ASK]], [[ASK, CALL]]),
        ([[ASK], [CALL]], [[ASK, CALL], []]),
        ([torch.ones(3, 2)], [torch.ones(3, 4)], [torch.ones(3, 1), torch.ones(3, 5)]),
        ([{"pixels": torch.ones(2, 4)}], [None, {"pixels": np.zeros((3, 4))}]),
    ],
    ids=lambda _: "",
)
def test_lists_join_in_either_order(appended, batches, order):
    remote = appended(*({"x": batch} for batch in batches[::order]))
    assert as_lists(remote["x"]) == as_lists([row for batch in batches[::order] for row in batch])


def test_a_list_takes_the_stored_dtype_only_if_nothing_is_lost(appended):
    assert_same(appended({"x": [0.5]}, {"x": [1, 0]})["x"], torch.tensor([0.5, 1, 0]))
    assert appended({"x": [None]}, {"x": [1, 0]})["x"] == [None, 1, 0]
    for later in [[0.5], torch.ones(1, dtype=torch.int32)]:
        with pytest.raises(RuntimeError, match='key "x"'):
            appended({"x": [1]}, {"x": later})


def test_a_tensor_of_another_trailing_shape_is_refused(appended):
    with pytest.raises(RuntimeError, match='key "x"'):
        appended({"x": torch.ones(1, 2)}, {"x": torch.ones(1, 3)})


def test_torch_may_pick_another_ragged_dimension(appended):
    batches = [jagged(*(torch.ones(3, n) for n in lengths)) for lengths in [(2, 4), (5, 5)]]
    rows = appended(*(TensorDict(p=batch, batch_size=[2]) for batch in batches))["p"].unbind()
    assert [row.shape for row in rows] == [(3, 2), (3, 4), (3, 5), (3, 5)]


def test_a_lone_number_or_string_counts_for_each_row(appended):
    batch = {"version": 3, "n": {"lr": np.float64(0.1)}, "uid": "a", "reward": torch.zeros(2)}
    remote = appended(batch, batch | {"reward": [1]})
    assert_same(remote["version"], torch.tensor([3, 3, 3]))
    assert (remote["n", "lr"].tolist(), remote["uid"]) == ([0.1] * 3, ["a"] * 3)
    with pytest.raises(RuntimeError, match="key 'loss'"):
        appended({"reward": torch.zeros(2), "loss": torch.tensor(1.0)})


@pytest.mark.parametrize(("keep_shared", "expected"), [(False, ["a", "a"]), (True, "a")])
def test_a_tensordicts_one_value_is_a_column_unless_it_is_to_stay_shared(
    client, keep_shared, expected
):
    name = uuid.uuid4().hex
    client.append(name, TensorDict(uid="a", batch_size=[2]), keep_shared=keep_shared)
    assert client[name]["uid"] == expected


def test_a_tensorclasss_shared_value_stays_shared_while_all_rows_have_it(appended):
    batch = Step(torch.ones(2), batch_size=[2])
    remote = appended(batch, batch)
    assert_same(remote.get("error"), NonTensorData(data=None, batch_size=[4]))
    assert Step.from_tensordict(remote.sample(2)).error is None
    failed = Step(torch.ones(1), "failed", batch_size=[1])
    assert appended(batch, failed)["error"] == [None, None, "failed"]


def test_a_tensorclass_without_a_batch_size_has_as_many_rows_as_its_first_tensor(appended):
    step = Step(torch.ones(3))
    assert (len(appended(step)), step.batch_size) == (3, ())


def test_members_join_whichever_optional_fields_they_have(appended):
    steps = [Step(torch.ones(1)), Step(torch.ones(2), "failed")]
    remote = appended(lazy_stack(steps[:1]), lazy_stack(steps))
    assert remote["error"] == [None, None, "failed"]


def test_chat_histories_join_whichever_turns_have_tool_calls(appended):
    from torchrl.data.llm import History

    chats = History.from_chats([[ASK], [ASK, CALL]])
    remote = appended(chats, chats)
    assert [len(remote[row]) for row in range(4)] == [1, 2, 1, 2]
    assert [remote[3][turn]["tool_calls"] for turn in range(2)] == [None, CALL["tool_calls"]]
    turns = appended(chats[0], chats[1])
    assert [turns[turn]["tool_calls"] for turn in range(3)] == [None, None, CALL["tool_calls"]]


def test_rows_are_overwritten_from_lists_of_any_length(appended):
    remote = appended({"ids": [[1], [2, 3], []], "chat": [[ASK], [ASK, CALL], []], "r": [0.5] * 3})
    remote[[0, 1]] = {"ids": [[4, 5], [6, 7]], "chat": [[CALL], [CALL]], "r": [1, 0]}
    remote[2] = {"ids": [8], "chat": [ASK, ASK], "r": 2}
    assert as_lists(remote["ids"]) == [[4, 5], [6, 7], [8]]
    assert (remote["chat"], remote["r"].tolist()) == ([[CALL], [CALL], [ASK, ASK]], [1, 0, 2])


def test_a_handle_is_copied_on_its_server(client, appended, monkeypatch):
    queue = appended({"i": torch.arange(4), "uid": list("abcd")})
    archive = appended()
    with monkeypatch.context() as patched:
        patched.setattr("tdserve._client.Encoded", None)  # So that nothing can be uploaded.
        assert client.append(archive.name, queue.take(2)).ids == range(2)
        assert client.append(archive.name, queue[1:]).ids == range(2, 3)
        assert client.append(archive.name, archive, max_rows=4).ids == range(3, 6)
        copy = client.put("copy of a handle", archive.select("uid"), batch_size=[4])
    assert (archive["i"].tolist(), copy["uid"]) == ([3, 0, 1, 3], list("dabd"))
    with pytest.raises(ValueError, match="batch_size"):
        client.put("copy of a handle", archive, batch_size=[5])


def test_a_handle_on_another_server_or_inside_a_dict_is_downloaded(cpu_server, client, appended):
    source = appended({"i": torch.arange(2)})
    with tdserve.connect(cpu_server.address) as other:
        assert_same(other.put(source.name, source).fetch(), source.fetch())
        assert other.append(source.name, source).ids == range(2, 4)
    assert appended({"inner": source, "r": 1})["inner", "i"].tolist() == [0, 1]


def test_members_may_lack_an_optional_tensor(appended):
    steps = [TensorDict(pixels=pixels) for pixels in [torch.ones(2), None, torch.ones(1)]]
    remote = appended(lazy_stack(steps[:2]), lazy_stack(steps[2:]))
    first, second, third = remote.get("pixels", as_list=True)
    assert (first.tolist(), second.data, third.tolist()) == ([1, 1], None, [1])


def test_tensors_and_arrays_join_optional_ones_as_what_they_are(appended):
    later = [[torch.ones(2).half()], [np.ones((1, 2), "i2"), np.ones((2, 2), "i2")]]
    _, tensor, *arrays = appended(*({"x": rows} for rows in [[None], *later]))["x"]
    assert_same(tensor, later[0][0])
    assert [(array.dtype, array.shape) for array in arrays] == [("i2", (1, 2)), ("i2", (2, 2))]


def test_lists_of_tensordicts_join_whatever_their_lengths(appended):
    def episodes(*lengths):
        return {"steps": [TensorDict(t=torch.arange(n), batch_size=[n]) for n in lengths]}

    def rows(*lengths):
        return {"row": [TensorDict(t=torch.arange(n)) for n in lengths]}

    for make, key in [(episodes, "steps"), (rows, "row")]:
        remote = appended(make(2, 2), make(3), make(1, 4))
        assert [len(row[key, "t"]) for row in remote] == [2, 2, 3, 1, 4]


@pytest.mark.parametrize("order", [1, -1])
def test_empty_lists_never_become_rows_with_elements(appended, order):
    batches = [{"x": [torch.ones(1, 4, 5), torch.ones(2, 4, 5)]}, {"x": [[[], []]]}]
    with pytest.raises(RuntimeError, match='key "x"'):
        appended(*batches[::order])


def test_python_floats_keep_the_digits_that_the_stored_dtype_can_hold(appended):
    time = 1767225660.5
    remote = appended({"t": np.zeros(1)}, {"t": [time]}, {"t": [0.0]})
    remote.update_rows([0], {"t": time})
    remote[2] = {"t": time}
    assert remote["t"].tolist() == [time] * 3
    assert appended({"i": [0]}, {"i": [123456789.0]})["i"].tolist() == [0, 123456789]
    assert appended({"v": [None]}, {"v": [0.1]})["v"] == [None, 0.1]
    assert_same(appended({"f": []}, {"f": [0.1]}, {"f": [0.1]})["f"], torch.full([2], 0.1))
    with pytest.raises(RuntimeError, match="would change as the stored int64"):
        appended({"i": [0]}, {"i": [1.00000001]})


def test_a_list_of_another_length_overwrites_a_row_that_was_equally_long_by_chance(appended):
    remote = appended({"ids": [[1, 2], [3, 4]], "chat": [[ASK], [ASK]], "r": torch.zeros(2, 1)})
    remote.update_rows([0], {"ids": [[5, 6, 7]], "chat": [[ASK, CALL]], "r": 1})
    assert as_lists(remote["ids"]) == [[5, 6, 7], [3, 4]]
    assert (remote["chat"], remote["r"].tolist()) == ([[ASK, CALL], [ASK]], [[1], [0]])


@pytest.mark.parametrize("order", [1, -1])
def test_lists_of_tensorclasses_join_whichever_optional_tensors_they_have(appended, order):
    bare, full = Step(torch.ones(1)), Step(torch.ones(1), torch.ones(2, dtype=torch.uint8))
    remote = appended(*({"s": steps} for steps in [[bare], [full, full], [bare, full]][::order]))
    errors = remote.get(("s", "error"), as_list=True)
    assert [error.dtype for error in errors if torch.is_tensor(error)] == [torch.uint8] * 3


def test_a_name_that_is_set_into_itself_is_stopped_by_the_budget():
    with tdserve.local_server(device="cpu", max_metadata_bytes="8MiB") as server:
        remote = tdserve.connect(server.address).put("x", {"a": 1})
        for number in range(10):
            remote.set(f"k{number}", remote)
        with pytest.raises(tdserve.ResourceExhaustedError, match="max-metadata-bytes"):
            [remote.set(f"k{number}", remote) for number in range(10, 20)]


def test_tied_weights_are_still_tied_after_a_restart(tmp_path):
    weight = torch.rand(2**20)
    with tdserve.local_server(device="cpu", data_dir=tmp_path) as server:
        tdserve.connect(server.address).put("model", dict.fromkeys("abc", weight))
    with tdserve.local_server(device="cpu", data_dir=tmp_path) as server:
        client = tdserve.connect(server.address)
        assert client.status().memory[0].used_bytes < 1.5 * weight.nbytes
        assert_same(client["model"]["c"], weight)
