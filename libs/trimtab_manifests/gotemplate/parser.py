"""Builds a template's tree, and refuses what could never be evaluated."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from trimtab_manifests.gotemplate import syntax
from trimtab_manifests.gotemplate.functions import FUNCTIONS
from trimtab_manifests.gotemplate.tokens import TemplateError, Token, constant_of, tokenize

_MAX_DEPTH = 50
_NAMED_CONSTANTS = {"true": True, "false": False, "nil": None}


class Parser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._tokens = list(tokenize(source))
        self._position = self._depth = 0
        self._variables = ["$"]
        self._in_range = False
        self.definitions: dict[str, list[syntax.Node]] = {}

    def parse(self) -> list[syntax.Node]:
        nodes = self._nodes()
        if self._peek().kind != "eof":
            self._refuse(self._peek(1), f"this {self._peek(1).text} belongs to no if or range")
        return nodes

    def _nodes(self) -> list[syntax.Node]:
        """Up to an `else`, an `end` or the end of the source."""
        nodes: list[syntax.Node] = []
        while self._peek().kind != "eof" and not (self._is_at("else") or self._is_at("end")):
            token = self._take()
            if token.kind == "text":
                nodes.append(syntax.Text(token.at, token.text))
            elif node := self._action():
                nodes.append(node)
        return nodes

    def _action(self) -> syntax.Node | None:
        word = self._peek()
        if word.text in ("if", "with", "range"):
            branch = self._branch()
            self._end(word)
            return branch
        if word.text in ("break", "continue"):
            if not self._in_range:
                self._refuse(word, f"{word.text} is allowed only inside a range")
            self._take()
            self._expect("}}")
            return syntax.Jump(word.at, word.text)
        if word.text in ("define", "block", "template"):
            return self._named_template()
        return self._pipeline("}}")

    def _branch(self) -> syntax.Branch:
        word, known, in_range = self._take(), len(self._variables), self._in_range
        otherwise: list[syntax.Node] = []
        with self._nested(word):
            pipeline = self._pipeline("}}", most_variables=2 if word.text == "range" else 1)
            self._in_range = in_range or word.text == "range"
            body = self._nodes()
            self._in_range = in_range
            if self._is_at("else"):
                self._position += 2
                if self._peek().text == word.text != "range":
                    otherwise = [self._branch()]
                else:
                    self._expect("}}")
                    otherwise = self._nodes()
        del self._variables[known:]
        return syntax.Branch(word.at, word.text, pipeline, body, otherwise)

    def _named_template(self) -> syntax.Include | None:
        word = self._take()
        name, pipeline = str(self._constant(self._expect("string")).value), None
        if word.text == "define" or (word.text == "template" and self._peek().kind == "}}"):
            self._expect("}}")
        else:
            pipeline = self._pipeline("}}")
        if word.text != "template":
            if name in self.definitions or (word.text == "define" and self._depth):
                self._refuse(word, f"define {name[:60]!r} once, and outside any other action")
            outer, self._variables, self._in_range = (self._variables, self._in_range), ["$"], False
            with self._nested(word):
                self.definitions[name] = self._nodes()
            self._end(word)
            self._variables, self._in_range = outer
        return None if word.text == "define" else syntax.Include(word.at, name, pipeline)

    def _pipeline(self, closing: str, most_variables: int = 1) -> syntax.Pipeline:
        start, variables, declares = self._peek(), [], False
        if start.kind == "variable" and self._peek(1).kind in (":=", "=", ","):
            variables = [self._take()]
            if self._peek().kind == "," and most_variables > 1:
                self._take()
                variables.append(self._expect("variable"))
            declares = self._expect(":=", "=").kind == ":="
        first, stages = self._command(), []
        while self._expect("|", closing).kind == "|":
            token = self._peek()
            if not isinstance(stage := self._command(), syntax.Call):
                self._refuse(token, "only a function can follow |")
            stages.append(stage)
        names = [each.text if declares else self._known(each) for each in variables]
        self._variables += names
        return syntax.Pipeline(start.at, first, stages, names, declares)

    def _command(self) -> syntax.Operand:
        token, first, arguments = self._peek(), self._operand(), []
        while self._peek().kind not in ("|", ")", "}}"):
            if self._peek().joined:
                self._refuse(self._peek(), f"unexpected {self._peek().text[:60]}")
            arguments.append(self._operand())
        if isinstance(first, syntax.Call):
            return syntax.Call(first.at, first.function, arguments)
        if arguments or token.text == "nil":
            self._refuse(token, f"{token.text[:60]} is not a function")
        return first

    def _operand(self) -> syntax.Operand:
        token = self._take()
        start: str | syntax.Pipeline = "."
        if token.kind in ("string", "character", "number"):
            return self._constant(token)
        if token.kind == "name":
            return self._named(token)
        if token.kind == ".":
            return syntax.Lookup(token.at, start, ())
        if token.kind == "(":
            with self._nested(token):
                start = self._pipeline(")")
        elif token.kind == "variable":
            start = self._known(token)
        elif token.kind != "field":
            self._refuse(token, f"expected a value, not {token.text[:60]}")
        fields = [token.text[1:]] if token.kind == "field" else []
        while self._peek().kind == "field" and self._peek().joined:
            fields.append(self._take().text[1:])
        return syntax.Lookup(token.at, start, fields)

    def _named(self, token: Token) -> syntax.Operand:
        if token.text in _NAMED_CONSTANTS:
            return syntax.Constant(token.at, _NAMED_CONSTANTS[token.text])
        if token.text not in FUNCTIONS:
            self._refuse(
                token,
                f"the function {token.text[:60]} is not supported; an item is written "
                f".{token.text[:60]}, and the functions are {', '.join(sorted(FUNCTIONS))}",
            )
        return syntax.Call(token.at, token.text)

    def _constant(self, token: Token) -> syntax.Constant:
        try:
            return syntax.Constant(token.at, constant_of(token))
        except ValueError as error:
            self._refuse(token, str(error))

    def _known(self, variable: Token) -> str:
        if variable.text not in self._variables:
            self._refuse(variable, f"{variable.text[:60]} is not defined; declare it with :=")
        return variable.text

    def _end(self, opener: Token) -> None:
        if not self._is_at("end"):
            self._refuse(opener, f"this {opener.text} needs an {{{{end}}}}, after one else at most")
        self._position += 2
        self._expect("}}")

    @contextmanager
    def _nested(self, token: Token) -> Iterator[None]:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            self._refuse(token, f"the template is nested more than {_MAX_DEPTH} deep")
        yield
        self._depth -= 1

    def _is_at(self, keyword: str) -> bool:
        return self._peek().kind == "{{" and self._peek(1).text == keyword

    def _peek(self, ahead: int = 0) -> Token:
        return self._tokens[min(self._position + ahead, len(self._tokens) - 1)]

    def _take(self) -> Token:
        self._position += 1
        return self._peek(-1)

    def _expect(self, *kinds: str) -> Token:
        if (token := self._take()).kind not in kinds:
            self._refuse(token, f"expected {' or '.join(kinds)}, not {token.text[:60]}")
        return token

    def _refuse(self, token: Token, problem: str) -> NoReturn:
        raise TemplateError(self._source, token.at, problem)
