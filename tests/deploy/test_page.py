"""The page at `/`, in headless Chromium. Screenshots go to build/screenshots/."""

import json
import re
import shutil
from contextlib import ExitStack, closing

import pytest
from harness import BUILD, Parrot, Server
from operator_files import Files, tenant
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"> <b>\\"x</b> &amp;'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def server(real_model, tmp_path_factory):
    tenants = tenant("search"), tenant("support"), tenant(MARKUP, key="markup")
    files = Files(tmp_path_factory.mktemp("page"), *tenants)
    flags = ["--served-model-name", f"model {MARKUP}", "--sse-keep-alive-interval", 0.1]
    with Parrot(real_model, *files.flags, *flags) as server:
        yield server


@pytest.fixture
def page(browser):
    """The test fails if a script throws, or if the page asks another origin for anything."""
    faults, origins = [], set()
    with browser.new_page(viewport={"width": 1360, "height": 820}) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
    assert not faults and len(origins) == 1


def use_key(page, key, verdict):
    page.get_by_placeholder("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("#access")).to_have_text(verdict)


def ask(page, prompt, **fields):
    """`fields` are added to the page's request on its way, to direct the parrot."""
    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )
    with page.expect_request("**/v1/chat/completions") as sent:
        page.get_by_label("Prompt").fill(prompt)
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def test_markup_in_a_prompt_a_reply_and_the_names_stays_text(page, server):
    page.goto(server.url)
    use_key(page, "markup", "Key accepted")
    ask(page, MARKUP, cache_salt=f"say:{MARKUP} 塔")
    expect(page.locator(".answer")).to_have_text(f"{MARKUP} 塔")
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator("#model")).to_have_text(f"model {MARKUP}")
    expect(page.locator("#own-usage")).to_contain_text(f"{MARKUP}, since midnight UTC: 1 request,")
    use_key(page, "root", "Admin key")
    expect(page.locator("tbody th").first).to_have_text(MARKUP)
    assert page.locator("img").count() == 1 and not page.locator("b").count()


def test_a_key_sees_other_tenants_only_if_it_is_an_admins(page, server):
    server.complete("Hi", key="support")
    page.goto(server.url)
    expect(page.locator("#access")).to_have_text("Key needed")
    ask(page, "Hello")
    expect(page.locator("#turns .error")).to_contain_text("send an API key")
    expect(page.get_by_label("Prompt")).to_have_value("Hello")
    use_key(page, "wrong 塔", "Key not valid")
    use_key(page, "root", "Admin key")
    expect(page.locator("tbody")).to_contain_text("support")
    use_key(page, "search", "Key accepted")
    assert "support" not in page.content()


def test_a_reply_streams_can_be_stopped_and_joins_the_conversation(page, server):
    page.goto(server.url)
    use_key(page, "search", "Key accepted")
    ask(page, "One", priority=100, max_tokens=60000)
    expect(page.locator(".answer")).to_contain_text("You are")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant")).to_contain_text("Stopped")
    server.wait_for_requests(0)
    messages = ask(page, "Two", cache_salt="say:Done", priority=600)["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "user"]
    expect(page.locator(".assistant").last).to_contain_text("2 tokens · first in")
    page.get_by_role("button", name="New chat").click()
    assert len(ask(page, "Three")["messages"]) == 1


def test_a_key_chooses_among_its_models(page, real_model, tmp_path):
    entries = [{"name": name, "model": str(real_model)} for name in ("open", f"a&b {MARKUP}")]
    (tmp_path / "models.json").write_text(json.dumps({"models": entries}))
    files = Files(tmp_path, tenant("few") | {"models": ["open"]})
    with Parrot(f"--models={tmp_path}/models.json", *files.flags) as server:
        page.goto(server.url)
        use_key(page, "root", "Admin key")
        page.get_by_label("Model").select_option(entries[1]["name"])
        assert ask(page, "Hi", cache_salt="say:Done")["model"] == entries[1]["name"]
        expect(page.locator(".answer")).to_have_text("Done")
        use_key(page, "few", "Key accepted")
        expect(page.locator("#model")).to_have_text("open")
        expect(page.get_by_label("Model")).to_be_hidden()


def test_the_shares_are_those_of_the_traffic(page, server):
    page.goto(server.url)
    use_key(page, "root", "Admin key")
    with ExitStack() as stack:
        for key, streams in ("search", 3), ("support", 1):
            body = {"prompt": [[1]] * streams, "max_tokens": 60000, "priority": 20}
            stack.enter_context(closing(server.send("POST", "/v1/completions", body, key=key)))
        for name, share in ("search", "7[456]%"), ("support", "2[456]%"):
            cell = page.locator("tr", has_text=name).locator("td").first
            expect(cell).to_have_text(re.compile(share))


def test_a_real_model_on_a_wide_screen_and_a_narrow_one(page, real_model, tmp_path):
    files = Files(tmp_path, tenant("search"), tenant("support"))
    flags = ["--served-model-name", "SmolLM2-135M-Instruct", "--kv-cache-tokens", 8192]
    with Server(real_model, *files.flags, *flags, "--threads", 1) as server:
        page.goto(server.url)
        use_key(page, "root", "Admin key")
        with ExitStack() as stack:
            for key, streams in ("search", 2), ("support", 1):
                body = {"prompt": ["Once"] * streams, "max_tokens": 999, "ignore_eos": True}
                stack.enter_context(closing(server.send("POST", "/v1/completions", body, key=key)))
            page.get_by_label("Max tokens").fill("40")
            page.get_by_label("Temperature").fill("0")
            ask(page, "What is the capital of France?")
            expect(page.locator(".assistant")).to_contain_text(re.compile("Paris.*tokens/s"))
            expect(page.locator("#running strong")).to_have_text("3")
            expect(page.locator("#output strong")).to_have_text(re.compile("^[1-9]"))
            for width, scheme in (1360, "light"), (375, "dark"):
                page.set_viewport_size({"width": width, "height": 820})
                page.emulate_media(color_scheme=scheme)
                page.screenshot(path=BUILD / f"screenshots/{width}.png", full_page=True)
                assert page.locator("html").evaluate("html => html.scrollWidth") == width
    expect(page.locator("#health")).to_have_text("Not reachable")
