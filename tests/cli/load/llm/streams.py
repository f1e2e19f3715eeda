"""Server-sent events of OpenAI's API, and what else these tests share."""

import itertools
import json

DONE = b"data: [DONE]\n\n"


def shared_words(prompts):
    columns = zip(*(prompt.split() for prompt in prompts), strict=False)
    return len(list(itertools.takewhile(lambda words: len(set(words)) == 1, columns)))


def event(**message):
    return f"data: {json.dumps(message, ensure_ascii=False)}\n\n".encode()


def delta(finish=None, **fields):
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish}])


def text(piece, finish=None, **fields):
    return event(choices=[{"index": 0, "text": piece, "finish_reason": finish}], **fields)


def counts(completion_tokens, prompt_tokens=7):
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}


def usage(completion_tokens, prompt_tokens=7):
    return event(choices=[], usage=counts(completion_tokens, prompt_tokens))
