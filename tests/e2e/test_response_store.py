"""The responses that previous_response_id continues: whose they are, and how long they last."""

import json
from contextlib import closing

import pytest
from dialects import calling, written
from harness import Parrot, wait_until
from operator_files import Files, tenant
from response_events import RESPONSES, check_stream
from test_responses import ASK, LOOK, prompt_of

CAPACITY = 40_000


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("tenants"), tenant("ann"), tenant("bob"))


@pytest.fixture(scope="module")
def module_server(real_model, files):
    flags = [*files.flags, "--response-store-bytes", CAPACITY, "--max-body-bytes", 12_000]
    with Parrot(real_model, *flags, key="ann") as server:
        yield server


def create(server, text="Hi", key=None, **body):
    return server.post(RESPONSES, {"input": text, "cache_salt": "say:Yes."} | body, key=key)


def is_stored(server, response, key=None):
    return server.request("GET", f"{RESPONSES}/{response['id']}", key=key).status == 200


def assert_cannot_be_continued(server, response, key=None):
    body = {"input": "More", "previous_response_id": response["id"]}
    error = server.request("POST", RESPONSES, body, key=key).error(400)
    assert (error["code"], error["param"]) == (
        "previous_response_not_found",
        "previous_response_id",
    )


def test_a_stored_conversation_has_the_prompt_of_one_that_is_sent_whole(serve):
    server = serve("hermes")
    said = "<think>Hm</think>Wait." + written("hermes", calling(("look", {"at": "塔"})))
    body = {"tools": [LOOK], "instructions": "Not kept.", "top_logprobs": 1}
    first = create(server, [ASK], cache_salt=f"say:{said}", **body)
    call_id = first["output"][-1]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "Tall"}
    body = {"input": [result], "previous_response_id": first["id"], "cache_salt": "say:Yes."}
    second = check_stream(server.succeed("POST", RESPONSES, body | {"stream": True}).body)
    assert server.get(f"{RESPONSES}/{second['id']}") == second

    whole = [ASK, *first["output"], result, *second["output"], ASK]
    expected = prompt_of(server, whole)
    assert "Hm" in expected and "Not kept." not in expected
    assert prompt_of(server, [ASK], previous_response_id=second["id"]) == expected
    references = [{"id": item["id"]} if "id" in item else item for item in whole]
    references[1]["type"] = "item_reference"
    assert prompt_of(server, references) == expected


def test_only_its_tenant_reaches_a_response(server, files):
    response = create(server)
    path = f"{RESPONSES}/{response['id']}"
    reference = {"input": [{"id": response["output"][0]["id"]}]}
    for key in "bob", "root":
        server.request("GET", path, key=key).error(404)
        server.request("DELETE", path, key=key).error(404)
        server.request("POST", RESPONSES, reference, key=key).error(400)
        assert_cannot_be_continued(server, response, key)
    server.request("GET", path, key="nobody").error(401)
    assert server.get(path) == response
    usage = response["usage"]
    rows = files.query("SELECT id, tenant, prompt_tokens, completion_tokens FROM requests")
    assert (response["id"], "ann", usage["input_tokens"], usage["output_tokens"]) in rows


def test_a_response_whose_client_leaves_is_billed_and_not_kept(server, files):
    body = {"input": "Hi", "stream": True}
    with closing(server.send("POST", RESPONSES, body)) as connection:
        with connection.getresponse() as stream:
            _, data = stream.readline(), stream.readline()
    response = json.loads(data.removeprefix(b"data: "))["response"]
    row = (response["id"], "cancelled")
    wait_until(lambda: row in files.query("SELECT id, outcome FROM requests"), "it is billed")
    assert not is_stored(server, response)


def test_a_deleted_turn_is_gone_from_its_conversation(server):
    first = create(server)
    second = create(server, previous_response_id=first["id"])
    deleted = server.succeed("DELETE", f"{RESPONSES}/{first['id']}").json()
    assert deleted == {"id": first["id"], "object": "response", "deleted": True}
    assert not is_stored(server, first)
    assert_cannot_be_continued(server, second)


def test_other_methods_and_routes_are_refused(server):
    path = f"{RESPONSES}/{create(server)['id']}"
    reply = server.request("POST", path, {})
    assert reply.error(405) and reply.headers["Allow"] == "GET, HEAD, DELETE"
    assert server.request("GET", f"{path}?stream=true").error(400)["param"] == "stream"
    server.request("POST", f"{path}/cancel", {}).error(404)
    server.request("POST", f"{RESPONSES}/compact", {}).error(404)
    server.request("GET", f"{RESPONSES}/resp_%FF%22").error(404)


def test_a_response_says_if_it_is_not_kept(server, real_model):
    def assert_not_kept(server, response):
        assert response["store"] is False and not is_stored(server, response)
        assert_cannot_be_continued(server, response)

    assert create(server)["store"] is True
    assert_not_kept(server, create(server, store=False))
    assert_not_kept(server, create(server, "word " * (CAPACITY // 20)))
    with Parrot(real_model, "--response-store-bytes", 0) as forgetful:
        assert_not_kept(forgetful, create(forgetful))


def test_a_tenant_that_floods_the_store_evicts_its_own_oldest(server):
    text = "word " * 800
    quiet = [create(server, text, "bob") for _ in range(3)]
    flood = [create(server, text) for _ in range(20)]
    assert all(is_stored(server, response, "bob") for response in quiet)
    kept = [is_stored(server, response) for response in flood]
    assert kept == sorted(kept) and 3 <= sum(kept) <= CAPACITY // len(text) - len(quiet)


def test_a_response_that_is_itself_evicted_says_so(real_model, tmp_path):
    names = [f"team{number}" for number in range(5)]
    flags = [*Files(tmp_path, *map(tenant, names)).flags, "--response-store-bytes", CAPACITY]
    with Parrot(real_model, *flags) as server:
        for name, words in zip(names, [1500] * 4 + [1600], strict=True):
            response = create(server, "word " * words, name)
            assert response["store"] == is_stored(server, response, name) == (words == 1500)


def test_a_conversation_lasts_an_hour_from_its_last_use(server):
    idle, first = create(server), create(server)
    server.skip_seconds(3000)
    second = create(server, previous_response_id=first["id"])
    server.skip_seconds(3000)
    assert not is_stored(server, idle)
    third = create(server, previous_response_id=second["id"])
    server.skip_seconds(3601)
    assert_cannot_be_continued(server, third)


def test_what_a_request_takes_from_the_store_is_bounded_like_a_body(server):
    first = create(server, "word " * 1300)
    second = create(server, "word " * 1300, previous_response_id=first["id"])
    references = [{"id": first["output"][0]["id"]}] * 100
    for body in {"previous_response_id": second["id"]}, {"input": references}:
        assert "over 12000 bytes" in server.request("POST", RESPONSES, body).error(400)["message"]
