"""`quantkiln ask`: has a real engine answer questions, and judges its answers."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from pipeline.digest import digest_of
from pipeline.errors import UserError, listed
from pipeline.files import write_atomically
from pipeline.progress import Progress, printable
from quantkiln.asking import report
from quantkiln.asking.interview import LEAST_ROOM, Interview
from quantkiln.asking.kept import AnswerFile, Asking, Conditions
from quantkiln.asking.model import SERVED_BY, AskedModel
from quantkiln.asking.question import Question
from quantkiln.asking.question_files import read_questions
from quantkiln.asking.report import Outcome
from quantkiln.asking.shipped import shipped_questions
from quantkiln.cli import as_path, parser_for
from quantkiln.showing.html import refuse_other_than_page
from quantkiln.showing.terminal import names_of, print_json
from stages.engines import ENGINES
from stages.engines.chat_servers import starter_for
from stages.engines.server import Server
from stages.models.manifests import outputs_in
from stages.sources.hub import with_its_folder

API_KEY = "QUANTKILN_API_KEY"  # the variable that has the key for --url
MOST_PARALLEL = 256
TEMPLATE_TOKENS = 512  # for what a chat template adds
Questions = Mapping[int, Question]  # by number


@dataclass(frozen=True)
class _Host:
    """What answers for a model: an engine that we start, or a server that runs already."""

    title: str
    server: Callable[[Questions], AbstractContextManager[Server]]


def main(arguments: list[str]) -> int:
    options = _parsed(arguments)
    _refuse_bad_options(options)
    questions = dict(enumerate(_questions(options), 1))
    models = _models(options)
    hosts = [_host(model, options) for model in models]
    outcomes = []
    try:
        for model, host in zip(models, hosts, strict=True):
            outcome = Outcome(model.name)
            outcomes.append(outcome)
            _ask(model, host, questions, outcome, options)
    finally:  # after Ctrl-C too
        _report(outcomes, questions, options)
    return int(any(outcome.failure for outcome in outcomes))


def _parsed(arguments: list[str]) -> Namespace:
    parser = parser_for("ask")
    add = parser.add_argument
    add(
        "outputs",
        nargs="*",
        type=as_path,
        help="outputs, a sweep's folder, or GGUF files. Put the float model first",
    )
    add("--questions", type=as_path, metavar="FILE", help="your own, in place of the shipped ones")
    add("--separator", help="of a table of questions, if that is not clear")
    add("--engine", choices=SERVED_BY, help="(default: the usual one for each format)")
    add("--engine-path", type=as_path, metavar="BIN", help="the folder of its python or programs")
    add(
        "--engine-flags",
        default="",
        metavar="FLAGS",
        help="for its server, as in --engine-flags='--threads 8'",
    )
    add(
        "--engine-timeout",
        type=float,
        default=1800,
        metavar="SECONDS",
        help="for each answer (default: 1800)",
    )
    add(
        "--url",
        help="a running server, such as http://localhost:8080. "
        f"Its key, if any, goes in ${API_KEY}",
    )
    add("--model", metavar="NAME", help="what that server calls the model, if it has several")
    add("--parallel", type=int, default=4, metavar="N", help="questions at a time (default: 4)")
    add("--max-tokens", type=int, default=1024, metavar="N", help="of an answer (default: 1024)")
    add(
        "--html",
        type=as_path,
        metavar="FILE",
        help="also write one page with the answers side by side",
    )
    add(
        "--save",
        type=as_path,
        metavar="FILE",
        help="write the first model's chats as a .jsonl file for data.path",
    )
    add(
        "--temperature",
        type=float,
        default=0.0,
        help="sample the answers, for --save (default: 0, greedy)",
    )
    add("--seed", type=int, default=0, help="for sampling")
    return parser.parse_intermixed_args(arguments)


def _refuse_bad_options(options: Namespace) -> None:
    if options.url and (options.engine or options.engine_path or options.engine_flags):
        raise UserError(
            "--url names a server that runs already. Leave out --engine and its options."
        )
    if options.model and not options.url:
        raise UserError("--model is for --url. Name an output without it.")
    if options.engine == "ollama" and options.engine_flags:
        raise UserError(
            "Ollama's server takes no flags. Set its variables, and leave out --engine-flags."
        )
    if not 1 <= options.parallel <= MOST_PARALLEL:
        raise UserError(f"--parallel takes 1 to {MOST_PARALLEL}.")
    if not (options.max_tokens > 0 and 0 < options.engine_timeout < 1e9):
        raise UserError("--max-tokens and --engine-timeout take a number above 0.")
    if not 0 <= options.temperature <= 2:
        raise UserError("--temperature takes 0 to 2.")
    if options.html:
        refuse_other_than_page(options.html)
    if options.save and (options.save.exists() or options.save.suffix.lower() != ".jsonl"):
        raise UserError(f"--save {options.save} must name a new file that ends in .jsonl.")


def _questions(options: Namespace) -> list[Question]:
    if not options.questions:
        return shipped_questions()
    questions = read_questions(options.questions, options.separator)
    if not any(question.expect for question in questions):
        Progress().warn(
            f"{options.questions} has no column named expect or answer, "
            "so no answer counts as right."
        )
    return questions


def _models(options: Namespace) -> list[AskedModel]:
    places: list[Path] = []
    for output in options.outputs:
        places += outputs_in(with_its_folder(output))
    if options.url and len(places) > 1:
        raise UserError("--url serves one model. Name only that output, or none.")
    if not places and not options.url:
        raise UserError("Name an output to ask, or a running server in --url.")
    if not places:
        return [AskedModel(options.model or "served")]
    names = names_of(places)
    return [AskedModel.at(place, name) for place, name in zip(places, names, strict=True)]


def _host(model: AskedModel, options: Namespace) -> _Host:
    if options.url:
        return _Host("A running server", lambda _: _running_server(options))
    engine = model.engine(options.engine)
    start = starter_for(engine, options.engine_path, options.engine_timeout)

    def server(questions: Questions) -> AbstractContextManager[Server]:
        longest = max(question.tokens for question in questions.values())
        margin = longest // 4  # as the count of tokens is an estimate
        context = longest + margin + TEMPLATE_TOKENS + options.max_tokens
        return start(model.serving(engine, context, options.parallel, options.engine_flags))

    return _Host(ENGINES[engine].title, server)


@contextmanager
def _running_server(options: Namespace) -> Iterator[Server]:
    url = options.url.rstrip("/").removesuffix("/chat/completions")
    address = urlsplit(url)
    if address.scheme not in ("http", "https") or not address.hostname or address.username:
        raise UserError(
            f"--url takes an address such as http://localhost:8080. A key goes in ${API_KEY}."
        )
    base = url if address.path else f"{url}/v1"
    server = Server("The server", base, options.engine_timeout, api_key=os.environ.get(API_KEY))
    if options.model:
        yield replace(server, model=options.model)
        return
    names = server.models()
    if len(names) > 1:
        raise UserError(f"The server has {listed(names, 'and')}. Choose one with --model.")
    yield replace(server, model=names[0]) if names else server


def _ask(
    model: AskedModel, host: _Host, questions: Questions, outcome: Outcome, options: Namespace
) -> None:
    """Asks one model, fills its outcome, and keeps the answers with its output."""
    questions = _within_context(questions, model, outcome)
    outcome.warnings += _handicaps(model, options.max_tokens)
    conditions = Conditions(
        engine=host.title,
        questions=digest_of(repr(questions)),
        is_shipped=not options.questions,
        max_tokens=options.max_tokens,
        context=model.context,
    )
    server_key = digest_of(options.url, options.model, options.engine_path, options.engine_flags)
    home = None if options.temperature else model.home  # sampled answers are no result to compare
    kept = AnswerFile.read(home) if home else AnswerFile()
    outcome.answers = kept.to_go_on_from(conditions, server_key)
    if outcome.answers:
        Progress().say(f"{model.name}: going on from {len(outcome.answers)} kept answers.")
    try:
        _collect_answers(model, host, questions, outcome, options)
    finally:  # after Ctrl-C too
        if home and any(not answer.error for answer in outcome.answers.values()):
            asking = Asking(conditions, server_key, outcome.in_order())
            is_whole = len(outcome.answers) == len(questions)
            _keep(asking, is_whole, kept, home, outcome)


def _collect_answers(
    model: AskedModel, host: _Host, questions: Questions, outcome: Outcome, options: Namespace
) -> None:
    """Starts the server, and adds the answers that the outcome lacks, or why that failed."""
    unasked = {number: questions[number] for number in questions if number not in outcome.answers}
    outcome.failure = "It was interrupted."  # which stands unless one of the ends below is reached
    try:
        with (
            host.server(questions) as server,
            Progress().track(f"ask {model.name}", len(unasked)) as advance,
        ):
            interview = Interview(
                server,
                context=model.context,
                max_tokens=options.max_tokens,
                temperature=options.temperature,
                seed=options.seed,
                parallel=options.parallel,
            )
            for answer in interview.answers(unasked):
                outcome.answers[answer.number] = answer
                advance(1)
        outcome.failure = outcome.fault_of_the_server()
    except UserError as error:
        outcome.failure = str(error)


def _handicaps(model: AskedModel, max_tokens: int) -> Iterator[str]:
    """Yields a warning for each trait of the model that may spoil its answers."""
    if model.context and model.context < max_tokens:
        yield f"Its context of {model.context:,} tokens cuts answers off before --max-tokens does."
    if model.lacks_chat_template:
        yield "It has no chat template, so the engine lays out the chats in a way of its own."


def _within_context(questions: Questions, model: AskedModel, outcome: Outcome) -> Questions:
    """Drops the questions on shipped documents that are too long for the model, with a warning.

    A question of the user's is asked whatever its length.
    """
    if model.context is None:
        return questions
    longest = model.context - LEAST_ROOM
    fitting = {}
    for number, question in questions.items():
        if question.document_tokens <= longest:
            fitting[number] = question
    if left_out := len(questions) - len(fitting):
        outcome.warnings.append(
            f"{left_out} questions are left out, as its context has only {model.context:,} tokens."
        )
    return fitting


def _keep(asking: Asking, is_whole: bool, kept: AnswerFile, home: Path, outcome: Outcome) -> None:
    """Writes the answers beside the output's manifest.

    `is_whole` says that each question was put, though the server may have failed at some.
    """
    earlier = kept.finished
    if is_whole and earlier and earlier.conditions.questions != asking.conditions.questions:
        outcome.warnings.append(
            "These answers replace the ones to other questions that it had kept."
        )
    file = AnswerFile(
        finished=asking if is_whole else earlier,
        unfinished=asking if outcome.failure else None,
    )
    try:
        file.write(home)
    except OSError as error:
        outcome.warnings.append(f"Its answers could not be kept in {home}: {error.strerror}.")
        return
    if outcome.failure:
        outcome.failure += (
            f" The answers so far are kept in {home}, and the same command goes on from there."
        )


def _report(outcomes: list[Outcome], questions: Questions, options: Namespace) -> None:
    has_answers = any(outcome.answers for outcome in outcomes)
    if options.json:
        print_json(report.as_json(outcomes))
    elif has_answers:
        report.print_report(outcomes)
    if options.html and has_answers:
        write_atomically(options.html, report.as_page(outcomes).encode(errors="replace"))
    if options.save and not outcomes[0].failure:
        chats = report.as_chats(outcomes[0], questions)
        write_atomically(options.save, "".join(chats).encode(errors="replace"))
        Progress().say(f"Saved {len(chats)} chats of {outcomes[0].name} in {options.save}.")
    for outcome in outcomes:
        if outcome.failure:
            print(printable(f"Error: {outcome.name}: {outcome.failure}"), file=sys.stderr)
