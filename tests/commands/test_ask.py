"""`quantkiln ask`, against a server of the tests' own."""

import json
import os
import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import command, drawn, ends_soon, process, run, succeeds

from quantkiln.asking.answer import Answer
from quantkiln.asking.question import Calls, Contains, IsJson, Question, ToolCall
from quantkiln.asking.question_files import read_questions
from quantkiln.asking.shipped import shipped_questions
from quantkiln.asking.tally import Share

LOOP = "The kiln is hot, and so the kiln is very hot indeed. " * 6
WEATHER = {"name": "weather", "parameters": {"type": "object"}}
OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}
ROWS = [
    {"question": "Capital?", "answer": "Paris"},
    {"question": "Sum?", "answer": 12},
    {"question": "Go on."},
    {"messages": [{"role": "user", "content": "Rain?"}], "tools": [WEATHER], "expect": OSLO},
]


def said(text, finish="stop", calls=()):
    calls = [{"function": call | {"arguments": json.dumps(call["arguments"])}} for call in calls]
    return {
        "choices": [{"message": {"content": text, "tool_calls": calls}, "finish_reason": finish}]
    }


REPLIES = {
    "Capital?": said("It is <b>paris</b>."),
    "Sum?": said("It is 120."),
    "Go on.": said(LOOP, "length"),
    "Rain?": said(None, "tool_calls", [OSLO]),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(
            request | {"path": self.path, "key": self.headers["Authorization"]}
        )
        reply = self.server.replies.get(request["messages"][-1]["content"], said("No idea."))
        reply(self) if callable(reply) else self.reply(reply)

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    Path("own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.requests, server.models = dict(REPLIES), [], ["served"]
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.asking = "--url", server.url, "--questions", "own.jsonl"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def out(tiny):
    return run("recipe=gguf", "quant.effort=round", f"model.path={tiny(num_hidden_layers=1)}")


def test_it_counts_the_answers_that_end_loop_and_are_right(server, monkeypatch):
    monkeypatch.setenv("QUANTKILN_API_KEY", "secret")
    (result,) = json.loads(succeeds("ask", *server.asking, "--json", "--html", "page.html"))
    assert (result["ended"], result["looped"], result["right"]) == (3 / 4, 1 / 4, 2 / 3)
    assert [answer["right"] for answer in result["answers"]] == [True, False, None, True]
    sent = {
        (each["path"], each["model"], each["temperature"], each["key"]) for each in server.requests
    }
    assert sent == {("/v1/chat/completions", "served", 0, "Bearer secret")}
    assert [{"type": "function", "function": WEATHER}] in [
        request.get("tools") for request in server.requests
    ]
    page = Path("page.html").read_text()
    assert "&lt;b&gt;paris" in page and "<b>" not in page


def test_several_questions_are_asked_at_a_time(server):
    together = threading.Barrier(len(ROWS), timeout=20)
    server.replies = dict.fromkeys(
        REPLIES, lambda handler: handler.reply(said(str(together.wait())))
    )
    succeeds("ask", *server.asking)


def test_the_interval_is_wilsons():
    # Newcombe, "Two-sided confidence intervals for the single proportion", 1998, table I.
    assert Share(81, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert Share(0, 20).interval == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize(
    ("expect", "reply", "is_right"),
    [
        (Contains("1200"), said("That is 1,200."), True),
        (Contains("12"), said("12.00 euros"), True),
        (Contains("12"), said("3.12, 12.5 or 112"), False),
        (Contains("5"), said("-5, or 5/2, or 1/5"), False),
        (Contains("5"), said("from 9-5"), True),
        (Contains("2.5"), said("2.50"), True),
        (Contains("ἄλφα"), said("Ἄλφα."), True),
        (Contains("день"), said("полдень"), False),
        (Contains("ice"), said("Nice."), False),
        (Contains("東京"), said("首都は東京です"), True),
        (Contains("Paris"), said("<think>Paris?</think>Lyon"), False),
        (Contains("Paris"), said("<think>Paris?", "length"), False),
        (Contains("kiln"), said(LOOP, "length"), False),
        (Contains("Oslo"), said("Oslo", calls=[OSLO]), False),
        (Calls(ToolCall("weather", {"city": "oslo"})), said("", calls=[OSLO]), True),
        (Calls(ToolCall("weather", {"city": "Rome"})), said("", calls=[OSLO]), False),
        (Calls(ToolCall("weather", {})), said(json.dumps(OSLO)), False),
        (IsJson({"a": [1, True]}), said('Here:\n```json\n{"a": [1.0, true]}\n```'), True),
        (IsJson({"a": [1, True]}), said('{"a": [1, 1]}'), False),
        (IsJson({"a": 1}), said('{"a": 1, "b": 2}'), False),
        (IsJson({"a": 1}), said("[" * 100_000), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_right(expect, reply, is_right):
    question = Question("kind", [{"content": "?"}], expect=expect)
    assert Answer.of(1, question, reply["choices"][0]).right is is_right


def test_a_list_loops_only_if_it_counts_on_for_ever():
    rows = "\n".join(f"{number} times seven is {7 * number}." for number in range(1, 21))
    choices = (said(rows, finish)["choices"][0] for finish in ("stop", "length"))
    assert [Answer.of(1, Question("", [{"content": ""}]), choice).looped for choice in choices] == [
        False,
        True,
    ]


def test_no_shipped_question_gives_its_answer_away():
    questions = shipped_questions()
    assert len({question.kind for question in questions}) == 8
    for question in questions:
        if isinstance(question.expect, Contains):
            is_in_it = question.expect.is_met_by(question.messages[0]["content"], [])
            assert is_in_it == bool(question.document_tokens), question


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.csv", "My quiz;\n\nQuestion ;ANSWER\r\nSum?;12\r\n;\r\n"),
        ("q.tsv", "\ufeffid\tprompt\texpected\n1\tSum?\t12\n"),
        ("q.json", '[{"problem": "Sum?", "answer": "5 + 7 = 12\\n#### 12"}]'),
        (
            "q.jsonl",
            '{"conversations": [{"from": "human", "value": "Sum?"}, {"from": "gpt", "value": '
            '"x"}], "expect": 12.0}',
        ),
    ],
)
def test_a_file_is_read_as_people_write_it(name, text):
    Path(name).write_text(text)
    assert read_questions(Path(name)) == [
        Question("q", [{"role": "user", "content": "Sum?"}], expect=Contains("12"))
    ]


def test_a_training_example_expects_the_call_that_it_ends_with():
    call = {"type": "function", "function": OSLO | {"arguments": json.dumps(OSLO["arguments"])}}
    messages = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    Path("q.jsonl").write_text(json.dumps({"messages": messages, "tools": json.dumps([WEATHER])}))
    (question,) = read_questions(Path("q.jsonl"))
    assert (question.messages, question.expect) == (messages[:1], Calls(ToolCall(**OSLO)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no questions"),
        ('{"answer": "a"}', "Row 1 of q.jsonl has no question"),
        ('{"question": "a", "expect": ["b"]}', "cannot be checked"),
        ('{"question": "a", "tools": [3]}', "a tool without a name"),
        ('{"question": "a"}\n' * 10_001, "limit of 10,000"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused_before_anything_is_asked(server, text, message):
    Path("q.jsonl").write_text(text)
    assert (
        message in command("ask", "--url", server.url, "--questions", "q.jsonl").err
        and not server.requests
    )


FAULTS = {
    "slow": (lambda handler: time.sleep(3), "gave no answer in 1 s"),
    "dead": (lambda handler: handler.connection.close(), "does not answer"),
    "error": (
        lambda handler: handler.reply({"error": {"message": "no memory"}}, 500),
        "error 500: no memory",
    ),
    "busy": (lambda handler: handler.reply(b"later", 503), "error 503: later"),
    "empty": (b"", "an empty reply"),
    "page": (b"<html>", "no JSON object"),
    "no choice": ({"choices": []}, "without an answer"),
    "redirect": (lambda handler: handler.reply(b"", 302, Location="/v1/models"), "error 302"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_the_answers_so_far_are_kept(server, out, fault):
    server.replies["Rain?"], message = FAULTS[fault]
    words = "ask", out, *server.asking, "--parallel", 1, "--engine-timeout", 1, "--json"
    result = command(*words)
    assert result.code == 1 and message in result.err and "goes on from there" in result.err
    assert json.loads(result.out)[0]["right"] == 1 / 2
    assert json.loads(succeeds("compare", out, "--json"))[0]["right"] == (
        1 / 2 if fault == "error" else None
    )
    command(*words, "--save", "chats.jsonl")
    assert not Path("chats.jsonl").exists()
    server.replies, server.requests = REPLIES, []
    assert json.loads(succeeds(*words))[0]["right"] == 2 / 3 and len(server.requests) == 1


def test_another_model_does_not_go_on_from_the_kept_answers(server, out):
    server.replies["Rain?"] = b""
    assert command("ask", out, *server.asking, "--model", "one", "--parallel", 1).code == 1
    server.replies, server.requests = REPLIES, []
    succeeds("ask", out, *server.asking, "--model", "other")
    assert len(server.requests) == len(ROWS)


def test_what_the_engine_cannot_parse_is_a_wrong_answer(server):
    server.replies["Capital?"] = lambda handler: handler.reply(
        {"error": "Failed to parse input at pos 2: Paris"}, 500
    )
    (result,) = json.loads(succeeds("ask", *server.asking, "--json"))
    assert (result["ended"], result["right"]) == (2 / 4, 1 / 3)


def test_a_server_that_takes_no_tools_answers_the_rest(server):
    server.replies["Rain?"] = lambda handler: handler.reply({"error": "no tools"}, 400)
    assert "leave out 1 of the questions. The server answered with error 400" in succeeds(
        "ask", *server.asking
    )
    server.replies = dict.fromkeys(REPLIES, said(""))
    assert "All answers are empty" in command("ask", *server.asking).err


def test_compare_and_the_card_show_the_result_and_no_question(server, out, tiny):
    succeeds("ask", out, *server.asking)
    succeeds("ask", out, "--url", server.url, "--temperature", 1)  # which is no result
    shares = "4", "75% (30-95)", "25% (5-70)", "67% (21-94)"
    assert " | ".join(shares) in succeeds("compare", out, "--markdown") and shares[3] in succeeds(
        "compare", out
    )
    succeeds("verify", out)
    succeeds("package", out, "repo")
    assert " | ".join(shares) in Path("repo/README.md").read_text() and shares[3] in succeeds(
        "compare", "repo"
    )
    succeeds("ask", "repo", *server.asking)
    published = b"".join(path.read_bytes() for path in Path("repo").iterdir())
    assert b"Capital?" not in published and server.url.encode() not in published
    run("recipe=gguf", "quant.effort=round", f"model.path={tiny()}", "overwrite=true")
    assert json.loads(succeeds("compare", out, "--json"))[0]["right"] is None


def test_documents_past_the_context_are_left_out(server, out):
    assert "8 questions are left out" in succeeds("ask", out, "--url", server.url)
    assert len(server.requests) == len(shipped_questions()) - 8


def test_saved_chats_are_text_to_calibrate_on(server, tiny):
    succeeds("ask", *server.asking, "--save", "chats.jsonl", "--temperature", 0.8)
    assert {request["temperature"] for request in server.requests} == {0.8}
    samples = drawn(tiny(), "data.path=chats.jsonl", "data.samples=1", "data.seq_len=256")
    lines = Path("chats.jsonl").read_text().splitlines()
    assert len(lines) == 3 and "Oslo" in lines[2] and samples
    assert "a new file" in command("ask", *server.asking, "--save", "own.jsonl").err


def test_a_server_with_several_models_needs_a_name(server):
    server.models = ["one", "other"]
    assert "one and other. Choose one with --model" in command("ask", *server.asking).err
    succeeds("ask", *server.asking, "--model", "other")
    assert {request["model"] for request in server.requests} == {"other"}


def write_llama_server(script):
    Path("bin").mkdir()
    Path("bin/llama-server").write_text(f"#!/bin/sh\ncd {Path.cwd()}\n{script}\n")
    Path("bin/llama-server").chmod(0o755)


ECHO = """
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(200)
        self.end_headers()
        text = "Lyon" if "worse" in sys.argv[2] else "Paris"
        choice = {"message": {"content": text}, "finish_reason": "stop"}
        self.wfile.write(json.dumps({"choices": [choice]}).encode())
    do_POST = do_GET
HTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.mark.posix("the engine's stand-in is a shell script")
def test_it_starts_an_engine_for_each_output_and_shows_where_they_differ(server, out):
    Path("echo.py").write_text(ECHO)
    write_llama_server(f'echo $$ >> pids; echo "$@" > flags; exec {sys.executable} echo.py "$@"')
    shutil.copytree(out, "worse")
    manifest = Path("worse/quantkiln.json")
    manifest.write_text(
        manifest.read_text().replace('"llama_cpp": {', '"llama_cpp": {"flags": "--log-file x",')
    )
    told = succeeds("ask", out, "worse", "--engine-path", "bin", "--questions", "own.jsonl")
    assert "Question 1: Capital?\n  out (right): Paris\n  worse (wrong): Lyon" in told
    assert (
        "--host 127.0.0.1" in Path("flags").read_text()
        and "--log-file" not in Path("flags").read_text()
    )
    assert [ends_soon(int(pid)) for pid in Path("pids").read_text().split()] == [True, True]


@pytest.mark.posix("the engine's stand-in is a shell script")
def test_an_engine_that_does_not_start_says_why(out, tiny):
    write_llama_server("echo error: unknown architecture; exit 3")
    assert "code 3: error: unknown architecture" in command("ask", out, "--engine-path", "bin").err
    assert (
        "Ollama does not read"
        in command(
            "ask", run("recipe=fp8", f"model.path={tiny()}", output="fp8"), "--engine", "ollama"
        ).err
    )


@pytest.mark.further
@pytest.mark.posix("the engine's stand-in is a shell script")
@pytest.mark.parametrize("signal", [15, 9])
def test_no_engine_outlives_the_command(out, signal):
    write_llama_server("sleep 600 & sleep 0.5; echo $$ $! > pids.new; mv pids.new pids; wait")
    with process("ask", out, "--engine-path", "bin") as asking:
        while not Path("pids").exists():
            assert asking.poll() is None
            time.sleep(0.05)
        os.kill(asking.pid, signal)
    assert [ends_soon(int(pid)) for pid in Path("pids").read_text().split()] == [True, True]
