"""The page at `/`, in headless Chromium. Screenshots go to build/screenshots/."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import pytest
from harness import BUILD, Parrot, Server
from operator_files import Files, tenant
from playwright.sync_api import expect, sync_playwright
from pooling_parrots import write_model

MARKUP = '<img src=x onerror="document.title=1"> <b>\\"x</b> &amp;'
DAY = 86_400
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def server(real_model, tmp_path_factory):
    marked = tenant(MARKUP, key="markup")
    marked["keys"][0]["limits"] = {"requests_per_minute": 999}
    tenants = tenant("search"), tenant("support"), marked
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
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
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
        page.get_by_label("Prompt", exact=True).fill(prompt)
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def answer_to(page, text):
    """Has the model say this, and waits until it is rendered."""
    page.get_by_role("button", name="New chat").click()
    ask(page, "Go", cache_salt=f"say:{text}", max_tokens=2000)
    expect(page.locator(".assistant[aria-busy=false]")).to_be_attached()
    return page.locator(".answer")


def copied(page):
    page.context.grant_permissions(["clipboard-read"])
    return page.evaluate("navigator.clipboard.readText()")


def assert_fits(page, name):
    """On a wide screen and a phone's."""
    for width, scheme in (1360, "light"), (390, "dark"):
        page.set_viewport_size({"width": width, "height": 820})
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=BUILD / f"screenshots/{name}-{width}.png", full_page=True)
        assert page.locator("html").evaluate("html => html.scrollWidth") == width
    page.set_viewport_size({"width": 1360, "height": 820})


def test_markup_in_a_prompt_a_reply_and_the_names_stays_text(page, server):
    page.goto(server.url)
    use_key(page, "markup", "Key accepted")
    ask(page, MARKUP, cache_salt=f"say:`{MARKUP} 塔`")
    expect(page.locator(".answer code")).to_have_text(f"{MARKUP} 塔")
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator("#model")).to_have_text(f"model {MARKUP}")
    expect(page.locator("#own-usage")).to_contain_text(f"{MARKUP}, since midnight UTC: 1 request,")
    use_key(page, "root", "Admin key")
    expect(page.locator("#shares tbody th").first).to_have_text(MARKUP)
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#sums tbody")).to_contain_text(f"{MARKUP}model {MARKUP}")
    expect(page.locator("#legend")).to_contain_text(MARKUP)
    expect(page.locator("#limits th")).to_have_text(f"{MARKUP}, key id of {MARKUP}")
    page.get_by_role("link", name="Models").click()
    expect(page.locator("#loaded tbody th")).to_have_text(f"model {MARKUP}")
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
    expect(page.locator("#shares")).to_contain_text("support")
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


def test_a_reply_is_markdown(page, server):
    page.goto(server.url)
    use_key(page, "search", "Key accepted")
    code = 'if (a < b && c) puts("<b>");\n'
    answer = answer_to(
        page,
        f"# Tides\n**High** at `6:25`, [see](https://example.com/?a=1&b=2)\n\n3. Wait\n4. Sail\n\n"
        f"```c\n{code}```\n\n| Pier | Min |\n|---|--:|\n| North | 5 |\n\n"
        f"- [x] Done\n\n> {'w' * 99}",
    )
    for selector, text in {
        "h1": "Tides",
        "strong": "High",
        "p code": "6:25",
        "a[href='https://example.com/?a=1&b=2'][target=_blank][rel='noopener noreferrer']": "see",
        "ol[start='3'] li:last-child": "Sail",
        "td[align=right]": "5",
        "li:has(input:checked:disabled)": "Done",
    }.items():
        expect(answer.locator(selector)).to_have_text(text)
    answer.get_by_role("button", name="Copy").click()
    assert copied(page) == code
    assert_fits(page, "markdown")


HOSTILE_HTML = [
    "<script>alert(1)</script><style>body{display:none}</style>",
    "a <img src=x onerror=alert(1)> <svg onload=alert(1)><a href=javascript:alert(1)>b</a></svg>",
    "<form id=key-form><input id=key name=key></form><iframe src=/metrics></iframe>",
    "<math><mtext><table><mglyph><style><!--</style><img title='--><img src=x onerror=alert(1)>'>",
    "<meta http-equiv=refresh content=0;url=/health><base href=/health>",
]
HOSTILE_MARKDOWN = [
    "[a](javascript:alert(1)) [b](JaVa&#x09;ScRiPt:alert(1)) <javascript:alert(1)>",
    "[a](data:text/html,x) [b](vbscript:x) [c](/v1/usage) [d](//example.com) [e][f]\n\n[f]: blob:x",
    '![a](/page/icon.svg?secret) ![b" onerror="alert(1)](x) [![](x)](y \'z" onclick="alert(1)\')',
    '```"><img src=x onerror=alert(1)>\n</code></pre><script>alert(1)</script>',
    "| <img src=x> |\n|-|\n| `</td><script>` |",
]


def test_hostile_markdown_can_only_be_read(page, server):
    page.goto(server.url)
    use_key(page, "search", "Key accepted")
    fetched = []
    page.on("request", lambda request: fetched.append(request.resource_type))
    for text in HOSTILE_HTML + HOSTILE_MARKDOWN:
        answer = answer_to(page, text)
        if text in HOSTILE_HTML:
            expect(answer).to_have_text(text)
        found = answer.locator("*").evaluate_all(
            "all => all.flatMap(one => [one.localName, ...one.getAttributeNames()])"
        )
        harmless = "p a br span div pre code button table thead tbody tr th td class type"
        assert set(found) <= set(harmless.split()), text
    link = answer_to(page, "![chart](https://example.com/?secret)").get_by_role("link")
    expect(link).to_have_attribute("title", "https://example.com/?secret")
    assert not {"image", "document", "stylesheet"} & set(fetched)


@pytest.mark.parametrize(
    "text",
    [">" * 50_000, "|a" * 120 + "\n" + "|-" * 120 + "\nb" * 120, "*a " * 200_000],
    ids=["deep", "square", "slow"],
)
def test_markdown_that_is_too_costly_is_shown_as_text(page, server, text):
    page.clock.install()
    page.goto(server.url)
    use_key(page, "search", "Key accepted")
    chunk = {"choices": [{"delta": {"content": text}}], "usage": {"completion_tokens": 1}}
    stream = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream))
    page.get_by_label("Prompt", exact=True).fill("Go")
    page.keyboard.press("Enter")
    expect(page.locator(".assistant[aria-busy]")).to_be_attached()
    if text.startswith("*"):
        page.clock.fast_forward(10_000)
    expect(page.locator(".assistant[aria-busy=false]")).to_be_attached()
    assert page.locator(".answer > .plain").text_content() == text


def test_the_system_prompt_and_the_request_as_code(page, real_model):
    awkward = 'it\'s "$HOME" `id` \\n 塔😀\nEOF'
    with Parrot(real_model, "--api-key", "secret") as server:
        page.goto(server.url)
        use_key(page, "secret", "Key accepted")
        page.get_by_text("System prompt").click()
        page.get_by_label("System message").fill("Be brief.")
        page.get_by_label("Max tokens").fill("50")
        assert ask(page, awkward)["messages"] == [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": awkward},
        ]
        page.get_by_role("button", name="Code").click()
        for language, runner in ("curl", "sh"), ("Python", sys.executable):
            page.get_by_label("Language").select_option(label=language)
            page.locator("#code .code button").click()
            code = copied(page)
            assert "secret" not in code
            environment = os.environ | {"API_KEY": "secret"}
            said = subprocess.check_output([runner, "-c", code], env=environment, text=True)
            said = json.loads(said)["choices"][0]["message"]["content"] if runner == "sh" else said
            assert "Be brief." in said and awkward in said
        assert_fits(page, "code")


@pytest.fixture(scope="module")
def team(real_model, tmp_path_factory):
    """Two tenants, which have used two priced models today and two days ago."""
    folder = tmp_path_factory.mktemp("team")
    write_model(folder, "bert", {"width": 4})
    models = [{"name": "embed", "model": str(folder)}]
    models.append({"name": "chat", "model": str(real_model), "aliases": ["gpt-4o"]})
    (folder / "models.json").write_text(json.dumps({"models": models}))
    files = Files(folder)
    search = tenant("search", cost_per_month=1000, max_running=4)
    search["keys"][0]["limits"] = {"tokens_per_day": 50}
    tenants = [search, tenant("support") | {"models": ["chat"]}, tenant("root", "admin")]
    prices = {"chat": {"input": 100_000, "output": 200_000}, "embed": {"input": 0.000001}}
    files.tenants.write_text(json.dumps({"prices": prices, "tenants": tenants}))
    with Parrot(f"--models={folder}/models.json", *files.flags) as server:
        noon = int(time.time()) // DAY * DAY + DAY // 2
        for moment in noon - 2 * DAY, noon:
            server.complete([1], key="root", max_tokens=0, cache_salt="date", priority=moment)
            server.complete([1] * 10, key="support", max_tokens=5)
        server.complete([1] * 10, key="search", max_tokens=10)
        server.post("/v1/embeddings", {"input": [5] * 25}, key="search")
        for _ in range(2):
            server.request("POST", "/v1/embeddings", {"input": [5] * 9}, key="search").error(429)
        server.noon = noon
        yield server


def open_view(page, team, view, key, verdict):
    page.clock.set_fixed_time(team.noon)
    page.goto(f"{team.url}/#/{view}")
    use_key(page, key, verdict)


def test_usage_and_cost_by_day_tenant_and_model(page, team):
    open_view(page, team, "usage", "root", "Admin key")
    expect(page.locator("#total-cost")).to_have_attribute("title", "7.200000000025")
    expect(page.locator("#sums tbody tr").first.locator("> *")).to_have_text(
        ["support", "chat", "4.00", "2", "20", "0", "10"]
    )
    expect(page.locator("#legend li")).to_have_text(["support 4.00", "search 3.00", "root 0.20"])
    bars = page.locator(".bar")
    expect(bars).to_have_count(30)
    for index, cost in (27, "2.10"), (28, "0.00"), (29, "5.10"):
        expect(bars.nth(index)).to_have_accessible_name(re.compile(f": {cost}$"))
    assert_fits(page, "usage")
    page.get_by_label("Measure").select_option("tokens")
    page.get_by_label("Colours").select_option("model")
    expect(page.locator("#legend li")).to_have_text(["chat 52", "embed 25"])
    bars.nth(27).hover()
    expect(page.locator("#legend li")).to_have_text(["chat 16", "embed 0"])
    page.get_by_label("Tenant").select_option("support")
    page.get_by_label("Period").select_option("7")
    expect(bars).to_have_count(7)
    expect(page.locator("#total-cost")).to_have_attribute("title", "4")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    _, *rows = download.value.path().read_text().splitlines()
    assert len(rows) == 2 and all(row.startswith('"support",') for row in rows)


def test_limits_and_refusals(page, team):
    open_view(page, team, "usage", "search", "Key accepted")
    expect(page.locator("#limits tr")).to_have_text(
        [
            re.compile("^search, key id of searchTokens a day90% 45 of 50, renewed in 12 h"),
            re.compile("^searchCost a month0% 3.00 of 1,000.00"),
            "searchRunning requests0% 0 of 4",
        ]
    )
    expect(page.get_by_role("meter").first).to_have_attribute("aria-valuenow", "90")
    expect(page.locator("#refusals tr > *")).to_have_text(["search", "Tokens a day", "2"])


def test_a_users_key_shows_only_its_own_usage_limits_and_models(page, team):
    open_view(page, team, "models", "root", "Admin key")
    expect(page.locator("#loaded tbody tr")).to_contain_text(["embedEmbedder", "called gpt-4oText"])
    expect(page.locator("#model option")).to_have_text(["chat"])
    assert_fits(page, "models")
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#sums")).to_contain_text("search")
    use_key(page, "support", "Key accepted")
    expect(page.locator("#total-cost")).to_have_attribute("title", "4")
    expect(page.locator("#limits")).to_contain_text("No limit is set")
    assert not re.search("search|embed|root", page.locator("main").inner_html())
    use_key(page, "wrong", "Key not valid")
    expect(page.locator("#usage-note")).to_have_text("Usage needs a key.")
    assert "support" not in page.locator("main").inner_html()


def test_a_server_with_only_an_embedder_and_no_ledger(page, tmp_path):
    write_model(tmp_path, "bert", {"width": 4})
    with Parrot(tmp_path) as server:
        page.goto(server.url)
        expect(page.locator("#no-chat")).to_be_visible()
        page.get_by_role("link", name="Usage").click()
        expect(page.locator("#usage-note")).to_contain_text("--usage-db")


def test_the_shares_are_those_of_the_traffic(page, server):
    page.goto(server.url)
    use_key(page, "root", "Admin key")
    with ExitStack() as stack:
        for key, streams in ("search", 3), ("support", 1):
            body = {"prompt": [[1]] * streams, "max_tokens": 60000, "priority": 20}
            stack.enter_context(closing(server.send("POST", "/v1/completions", body, key=key)))
        for name, share in ("search", "7[456]%"), ("support", "2[456]%"):
            cell = page.locator("#shares tr", has_text=name).locator("td").first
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
            expect(page.locator(".assistant")).to_contain_text(re.compile("Paris.*tokens/s", re.S))
            expect(page.locator("#running strong")).to_have_text("3")
            expect(page.locator("#output strong")).to_have_text(re.compile("^[1-9]"))
            assert_fits(page, "chat")
    expect(page.locator("#health")).to_have_text("Not reachable")
