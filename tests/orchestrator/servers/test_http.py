import asyncio
import gzip
import json
import random
from contextlib import asynccontextmanager

import numpy as np
import pytest

from orchestrator.rollouts.generation import Sampling
from orchestrator.servers.completions import read_reply
from orchestrator.servers.engine import ServerError
from orchestrator.servers.http import HttpClient
from shared.errors import InputError
from shared.runtime.spool import Spool

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
ZIPPED = gzip.compress(b"ok", mtime=0)  # it is in the name of a test, which every worker must collect alike


@asynccontextmanager
async def served(replies):
    """A client of a server that sends these bytes in turn. None hangs up, and ... waits for the client to."""
    replies, requests, writers, hung_up = iter(replies), [], [], asyncio.Event()

    async def serve(reader, writer):
        writers.append(writer)
        while line := await reader.readline():
            head = (await reader.readuntil(b"\r\n\r\n")).lower().split(b"content-length: ")
            body = await reader.readexactly(int(head[1].split()[0]) if head[1:] else 0)
            requests.append((writers.index(writer), *line.decode().split()[:2], body))
            if (reply := next(replies)) is not ...:
                writer.write(reply or b"")
                if not reply or b"close" in reply:
                    return writer.close()
        hung_up.set()
        return writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        client = HttpClient(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/prefix/v1")
        try:
            yield client, requests, hung_up
        finally:
            await client.close()


@pytest.mark.parametrize(
    ("reply", "next_connection"),
    [
        (OK, 0),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK, 0),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n", 0),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(ZIPPED), ZIPPED), 0),
        (b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nok", 1),
    ],
)
def test_a_reply_is_read_however_a_proxy_frames_it(reply, next_connection):
    async def main():
        async with served([reply, OK]) as (client, requests, _):
            assert await client.request("POST", "/a?b=c", {"d": 1}) == await client.request("GET", "/e") == b"ok"
        assert requests == [(0, "POST", "/prefix/a?b=c", b'{"d":1}'), (next_connection, "GET", "/prefix/e", b"")]

    asyncio.run(main())


def test_a_redirect_is_followed_with_the_body():
    async def main():
        moved = b"HTTP/1.1 307 Moved\r\nLocation: /b\r\nContent-Length: 0\r\n\r\n"
        async with served([moved, moved, OK]) as (client, requests, _):
            assert await client.request("POST", "/a", [1]) == b"ok"
        assert requests[-1][1:] == ("POST", "/b", b"[1]")

    asyncio.run(main())


@pytest.mark.parametrize(
    "reply", [None, b"SSH-2.0 close\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nclose"]
)
def test_a_broken_reply_is_the_servers_fault_and_only_a_get_is_sent_again(reply):
    async def main():
        async with served([reply, None, OK]) as (client, requests, _):
            with pytest.raises(ServerError, match="cannot be reached"):
                await client.request("POST", "/a")
            assert await client.request("GET", "/b") == b"ok"
        assert [each[1] for each in requests] == ["POST", "GET", "GET"]

    asyncio.run(main())


def test_a_cancelled_request_closes_its_connection_so_that_the_server_drops_it():
    async def main():
        async with served([..., OK]) as (client, requests, hung_up):
            task = asyncio.create_task(client.request("POST", "/a"))
            while not requests:
                await asyncio.sleep(0.01)
            task.cancel()
            await hung_up.wait()
            assert await client.request("POST", "/b") == b"ok"

    asyncio.run(main())


def test_a_key_with_a_line_break_is_refused():
    with pytest.raises(InputError, match="line break"):
        HttpClient("http://127.0.0.1:1", "key\n")


def test_a_completion_is_read_whatever_its_words_spell_and_however_its_fields_lie():
    for seed in range(500):
        read_a_random_reply(seed)


def read_a_random_reply(seed):
    rng = random.Random(seed)
    words = [
        "a",
        "]",
        "}]}",
        "}]},",
        "]}}",
        '}]},"finish_reason',
        "finish_reason",
        "token_logprobs",
        '],"tokens":',
        '"',
        "\\",
    ]
    words += [']},"a":', '"text_offset":[']

    def ordered(fields):
        return dict(rng.sample(list(fields.items()), len(fields))) if seed % 4 == 0 else fields

    def choice(index):
        tokens = rng.choices(words if seed % 2 else words[:6], k=rng.randint(1, 4))
        numbers = [-rng.random() for _ in tokens]
        tops = [{token: number} for token, number in zip(tokens, numbers, strict=True)]
        logprobs = ordered({"text_offset": [0], "token_logprobs": numbers, "tokens": tokens, "top_logprobs": tops})
        fields = {"index": index, "text": "".join(tokens), "logprobs": logprobs}
        return ordered(fields | {"finish_reason": rng.choice(["stop", "length"]), "token_ids": [index] * len(tokens)})

    choices = [choice(index) for index in range(3)]
    raw = json.dumps({"choices": choices}, separators=rng.choice([None, (",", ":")])).encode()
    for sent, read in zip(choices, read_reply(raw, [1], Sampling(3, 1, 4, 0), "url"), strict=True):
        assert (read.text, read.finish_reason, list(read.ids)) == (
            sent["text"],
            sent["finish_reason"],
            sent["token_ids"],
        )
        assert list(read.logprobs) == list(np.float32(sent["logprobs"]["token_logprobs"]))


def test_a_spooled_reply_is_whole_or_an_error(tmp_path):
    body = random.Random(0).randbytes(300_000).replace(b"close", b"")
    sized, zipped = b"Content-Length: %d\r\n\r\n", gzip.compress(body)
    whole = [
        sized % len(body) + body,
        b"Content-Encoding: gzip\r\n" + sized % len(zipped) + zipped,
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % len(body) + body + b"\r\n0\r\n\r\n",
    ]
    cut_off = b"Connection: close\r\n" + sized % (len(body) + 1) + body
    replies = [*(b"HTTP/1.1 200 OK\r\n" + each for each in (*whole, cut_off)), OK.replace(b"200", b"503")]

    async def main():
        async with served(replies) as (client, *_):
            for _ in whole:
                assert await client.post_into(Spool(tmp_path), "/", {}) == body
            for message in ("cannot be reached", "with 503: ok"):
                with pytest.raises(ServerError, match=message):
                    await client.post_into(Spool(tmp_path), "/", {})

    asyncio.run(main())
