"""Images in an agent's calls: in each API with its own client, with published templates, and in whole runs."""

import base64
import io

import anthropic
import numpy as np
import openai
import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, Idefics3Processor

from orchestrator.algorithms.distill import LOGPROBS
from orchestrator.data.prompt_images import MAX_IMAGES
from orchestrator.data.tokenizer import Tokenizer
from orchestrator.formats.chat_format import ChatFormat
from orchestrator.rollouts.records import from_record
from shared.config import ModelConfig
from shared.modeling.vision.files import as_data_url
from tests.support import families, vision
from tests.support.project import Project
from tests.support.threads import ServerThread
from tests.support.vision import picture

WIDE, TALL = picture(0), picture(1, (12, 40), "JPEG")
FUNCTION = families.TOOLS[0]["function"]


@pytest.fixture
def seeing(tmp_path, vlm_of):
    """A tiny model's image processor, with a published template and a tokenizer that spells anything."""

    def format_of(template):
        source, folder = vlm_of("qwen2_vl" if template.startswith("qwen") else "idefics3"), tmp_path / template
        tokenizer = families.save_tokenizer(folder, template)
        tokenizer.add_tokens([*vision.QWEN_TOKENS, *vision.TILE_TOKENS], special_tokens=True)
        tokenizer.save_pretrained(folder)
        config = AutoConfig.from_pretrained(source)
        config.image_token_id = tokenizer.convert_tokens_to_ids("<|image_pad|>" if "qwen" in template else "<image>")
        config.text_config.update({"eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 16384})
        for each in (config, AutoImageProcessor.from_pretrained(source, backend="pil")):
            each.save_pretrained(folder)
        return ChatFormat(Tokenizer(ModelConfig(name=str(folder), seq_len=16384)))

    return format_of


def by_transformers(chat, messages, images, **options):
    """The ids of a whole conversation, with nothing of Tandem's."""
    tokenizer, pixels = chat.tokenizer.own, [Image.open(io.BytesIO(each)) for each in images]
    processor = AutoImageProcessor.from_pretrained(chat.tokenizer.model.name, backend="pil")
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
    if "<|image_pad|>" not in text:
        whole = Idefics3Processor(processor, tokenizer, image_seq_len=4)
        return whole(images=[pixels], text=text, add_special_tokens=False)["input_ids"][0]
    first, *rest = text.split("<|image_pad|>")  # Qwen's whole processor needs torchvision
    counts = processor(images=pixels)["image_grid_thw"].prod(1) // 4
    text = first + "".join("<|image_pad|>" * int(count) + after for count, after in zip(counts, rest, strict=True))
    return tokenizer.encode(text, add_special_tokens=False)


def parts(*items, text="text", image=lambda file: {"type": "image_url", "image_url": {"url": as_data_url(file)}}):
    return [{"type": text, "text": each} if isinstance(each, str) else image(each) for each in items]


def input_parts(*items):
    return parts(*items, text="input_text", image=lambda file: {"type": "input_image", "image_url": as_data_url(file)})


def blocks(*items):
    def image(file):
        data = base64.b64encode(file).decode()
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    return parts(*items, image=image)


def user(content):
    return {"role": "user", "content": content}


async def chat_completions(own, question, result, last):
    async def ask(*new):
        messages.extend(new)
        reply = await own.client.chat.completions.create(model="any", messages=messages, tools=families.TOOLS)
        messages.append(reply.choices[0].message)
        return messages[-1]

    messages = []
    [call] = (await ask(user(parts(*question)))).tool_calls
    await ask({"role": "tool", "tool_call_id": call.id, "content": parts(*result)})
    await ask(user(parts(*last)))


async def responses(own, question, result, last):
    async def ask(item, **options):
        tools = [{"type": "function", **FUNCTION}]
        return await own.client.responses.create(model="any", input=[item], tools=tools, **options)

    first = await ask(user(input_parts(*question)))
    output = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": input_parts(*result)}
    second = await ask(output, previous_response_id=first.id)
    await ask(user(input_parts(*last)), previous_response_id=second.id)


async def messages(own, question, result, last):
    async def ask(content):
        turns.append(user(content))
        options = {"tools": [{"name": "weather", "description": "?", "input_schema": families.PARAMETERS}]}
        counted = await own.anthropic.messages.count_tokens(model="any", messages=turns, **options)
        reply = await own.anthropic.messages.create(model="any", max_tokens=999, messages=turns, **options)
        assert counted.input_tokens == reply.usage.input_tokens == len(own.server.prompts[-1].token_ids)
        turns.append({"role": "assistant", "content": reply.content})
        return reply.content[-1]

    turns = []
    use = await ask(blocks(*question))
    await ask([{"type": "tool_result", "tool_use_id": use.id, "content": blocks(*result)}])
    await ask(blocks(*last))


@pytest.mark.parametrize("play", [chat_completions, responses, messages])
@pytest.mark.parametrize("template", ["qwen3_vl", "qwen2_5_vl", "qwen3_5_nothink", "idefics3"])
def test_images_in_messages_and_in_a_result_make_one_sequence(serve, seeing, template, play):
    chat, family = seeing(template), families.family_of(template)
    turns = [WIDE, "Rain?"], ["See ", TALL], ["And", WIDE, "?"]
    own = serve(lambda own: play(own, *turns), [family.call, family.answer, family.answer], chat=chat)

    assert [each.images for each in own.server.prompts] == [(WIDE,), (WIDE, TALL), (WIDE, TALL, WIDE)]
    [sequence], last = own.session.calls.sequences(), own.server.prompts[-1]
    assert sequence.token_ids[: len(last.token_ids)].tolist() == last.token_ids
    assert own.session.calls.images() == [last.images]
    assert [each["messages"][-2]["content"] for each in own.session.calls.transcript()] == [
        "<image>Rain?",
        "See <image>",
        "And<image>?",
    ]
    if template == "qwen3_vl":  # it knows tools, and writes earlier turns as they were sampled
        question, result, more = (parts(*each, image=lambda _: {"type": "image"}) for each in turns)
        called = {"role": "assistant", "content": "", "tool_calls": [{"function": families.CALL}]}
        whole = [user(question), called, {"role": "tool", "content": result}]
        whole += [{"role": "assistant", "content": family.answer}, user(more)]
        assert last.token_ids == by_transformers(chat, whole, last.images, tools=families.TOOLS)


@pytest.mark.parametrize("template", ["qwen3_vl", "qwen2_5_vl", "idefics3"])
def test_several_turns_have_the_tokens_that_transformers_makes_of_them(serve, seeing, template):
    async def test(own):
        sent = []
        for turn in turns:
            sent.append(user(parts(*turn)))
            options = {"model": "any", "messages": sent, "extra_body": {"chat_template_kwargs": numbered}}
            sent.append((await own.client.chat.completions.create(**options)).choices[0].message)

    chat, numbered = seeing(template), {"add_vision_id": True}
    turns = [["No image."], [TALL, WIDE, "These?"], ["Sure?"], ["And ", TALL]]
    own = serve(test, [families.family_of(template).answer] * 4, chat=chat)
    answer = {"role": "assistant", "content": parts(families.ANSWER)}
    whole = [each for turn in turns for each in (user(parts(*turn, image=lambda _: {"type": "image"})), answer)]
    assert own.server.prompts[-1].token_ids == by_transformers(chat, whole[:-1], [TALL, WIDE, TALL], **numbered)
    assert len(own.session.calls.sequences()) == 1


def test_the_same_words_with_another_image_are_another_conversation(serve, seeing):
    async def test(own):
        api = own.client.chat.completions
        reply = (await api.create(model="any", messages=[user(parts(WIDE))])).choices[0].message
        await api.create(model="any", messages=[user(parts(picture(5))), reply, user("?")])

    calls = serve(test, ["a", "b"], chat=seeing("qwen3_vl")).session.calls
    assert sorted(calls.images()) == sorted([(WIDE,), (picture(5),)])


@pytest.mark.parametrize(("template", "token"), [("qwen3_vl", "<|image_pad|>"), ("idefics3", "<image>")])
def test_text_that_spells_an_images_token_takes_no_images_place(serve, seeing, template, token):
    async def test(own):
        tools = [{"type": "function", "function": {"name": "draw", "description": f"Makes a {token}."}}]
        sent = [user(parts(f"<image>{token}", WIDE))]
        reply = await own.client.chat.completions.create(model="any", messages=sent, tools=tools)
        sent += [reply.choices[0].message, user(parts("Now ", TALL))]
        await own.client.chat.completions.create(model="any", messages=sent, tools=tools)

    chat = seeing(template)
    own = serve(test, [f"A {token}.", "B"], chat=chat)
    last, placeholder = own.server.prompts[-1], chat.tokenizer.own.convert_tokens_to_ids(token)
    assert last.with_placeholders.count(placeholder) == 2 and len(own.session.calls.sequences()) == 2
    assert all(each in chat.tokenizer.own.decode(last.token_ids) for each in (f"A {token}.", f"<image>{token}"))


def test_an_image_is_made_opaque_and_decoded_once_and_its_detail_is_named_in_the_log(
    serve, seeing, monkeypatch, caplog
):
    async def test(own):
        for _ in range(3):
            await own.client.responses.create(model="any", input=[user([input_parts(clear)[0] | {"detail": "low"}])])

    Image.new("RGBA", (16, 16)).save(file := io.BytesIO(), "PNG")
    chat, clear, checked = seeing("qwen3_vl"), file.getvalue(), []
    monkeypatch.setattr(chat.tokenizer, "check_image", checked.append)
    [first], _, [third] = (each.images for each in serve(test, "abc", chat=chat).server.prompts)
    assert first is third and checked == [first] and Image.open(io.BytesIO(first)).getpixel((0, 0)) == (255, 255, 255)
    assert caplog.text.count("an image's detail") == 1


def test_no_url_is_fetched_and_no_file_is_opened(serve, seeing, tmp_path):
    async def test(own):
        async def image(request):
            fetched.append(request)
            return web.Response(body=WIDE)

        (app := web.Application()).router.add_get("/a.png", image)
        async with LocalServer(app) as server:
            for name in (str(server.make_url("/a.png")), str(path), path.as_uri()):
                for part in ({"type": "image_url", "image_url": {"url": name}}, {"type": "image", "path": name}):
                    with pytest.raises(openai.BadRequestError, match="opens no URL or file"):
                        await own.client.chat.completions.create(model="any", messages=[user([part])])
                for part in ({"image_url": name}, {"file_id": name}):
                    with pytest.raises(openai.BadRequestError, match="opens no URL or file"):
                        await own.client.responses.create(model="any", input=[user([{"type": "input_image"} | part])])
                with pytest.raises(anthropic.BadRequestError, match="opens no URL or file"):
                    block = {"type": "image", "source": {"type": "url", "url": name}}
                    await own.anthropic.messages.create(model="any", max_tokens=9, messages=[user([block])])

    (path := tmp_path / "a.png").write_bytes(WIDE)
    fetched = []
    assert not serve(test, [], chat=seeing("qwen3_vl")).server.prompts and not fetched


def test_what_the_model_cannot_be_shown_is_refused_with_the_cause(serve, seeing, monkeypatch):
    Image.new("1", (8000, 8000)).save(huge := io.BytesIO(), "PNG")
    refused = {
        "65 images, and the limit is 64": user(parts(*[b"not even looked at"] * (MAX_IMAGES + 1))),
        "50,000,000 pixels": user(parts(huge.getvalue())),
        "none of the formats": user(parts(b"words")),
        "it is broken": user(parts(WIDE[:99])),
        "no data URL in base64": user([{"type": "image_url", "image_url": "data:image/png,abc"}]),
        "model cannot take: .*aspect ratio": user(parts(picture(0, (900, 2)))),
        "neither in a user's message": {"role": "system", "content": parts(WIDE)},
        "that an episode may have": user(parts(*(picture(seed, (64, 64)) for seed in range(9)))),
    }

    async def test(own):
        for cause, message in refused.items():
            with pytest.raises(openai.BadRequestError, match=cause):
                await own.client.chat.completions.create(model="any", messages=[message, user("?")])

    monkeypatch.setattr("orchestrator.data.inline_images.MAX_EPISODE_BYTES", 99_000)
    assert not serve(test, [], chat=seeing("qwen3_vl")).server.prompts


@pytest.mark.parametrize("play", [chat_completions, responses, messages])
def test_a_model_that_cannot_see_says_so(serve, play):
    async def test(own):
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=r"an image, but .* type llama"):
            await play(own, [WIDE], [], [])

    serve(test, [])


# Each episode has images of its own. It drops its oldest, as agents do with screenshots, and ends with none.
AGENT = """
import base64, pathlib, random
import anthropic

def run():
    client, turns, first = anthropic.Anthropic(), [], 3 * random.randrange(9)

    def shown(number):
        file = pathlib.Path(__file__).with_name(f"{first + number}.png").read_bytes()
        return {"type": "image", "source": {"type": "base64", "data": base64.b64encode(file).decode()}}

    def ask(*content):
        turns.append({"role": "user", "content": list(content)})
        reply = client.messages.create(model="any", max_tokens=99, messages=turns)
        turns.append({"role": "assistant", "content": reply.content})
        return reply.content[0].text

    said = ask(shown(0), {"type": "text", "text": "abc"})
    said += ask({"type": "tool_result", "tool_use_id": "1", "content": [shown(1)]})
    del turns[:2]
    said += ask(shown(2))
    turns.clear()
    return f"{first} {said}" + ask({"type": "text", "text": "d"})
"""
FILES = [picture(number, [(24, 16), (12, 40), (40, 12)][number % 3]) for number in range(27)]


@pytest.fixture
def project(tmp_path, vlm_of, request):
    project = Project(tmp_path, vlm_of(request.param))
    project.config_path.write_text(project.config_path.read_text().replace("seq_len = 64", "seq_len = 256"))
    (tmp_path / "agent.py").write_text(AGENT)
    for number, file in enumerate(FILES):
        (tmp_path / f"{number}.png").write_bytes(file)
    project.configure(agent="agent.py:run")
    return project


ONE_STEP = "--buffer.max-staleness 0 --max-steps 1 --groups-per-step 2 --group-size 3 --eval.env []"


def references(project, folder):
    """For each sequence: its payload, its number, and what transformers makes of it with the files that the agent sent.

    Their number of tokens says which those were. transformers refuses a sequence in which the model wrote such a token.
    """
    model, chat = vision.load_whole(folder), ChatFormat(Tokenizer(project.config().model))
    token = model.config.image_token_id
    for row in project.rollouts("trained"):
        payload, own = from_record(row).payload, FILES[int(row["completion"].split()[0]) :]
        windows = {0: []}
        for files in (own[:1], own[:2], own[1:3]):
            question = [user([{"type": "image"}] * len(files))]
            windows[by_transformers(chat, question, files).count(token)] = files
        assert len(windows) == 4
        for number, each in enumerate(payload.sequences):
            if token not in each.token_ids[each.positions]:
                ids = each.token_ids.tolist()
                with torch.no_grad():
                    yield (
                        payload,
                        number,
                        vision.reference_logprobs(model, ids, each.positions, windows[ids.count(token)]),
                    )


@pytest.mark.slow
@pytest.mark.parametrize("project", ["qwen3_vl"], indirect=True)
def test_server_and_trainer_both_give_the_whole_models_own_log_probabilities(project, command):
    command("rl", ONE_STEP).succeeds()

    [step], found = project.steps(), list(references(project, project.config().model.name))
    assert step["logprob_gap/mean"] < 1e-5 and step["grad_norm"] > 0 and len(found) >= 12
    for payload, number, own in found:
        np.testing.assert_allclose(payload.sequences[number].logprobs, own, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("project", ["idefics3"], indirect=True)
def test_a_teacher_sees_each_sequences_own_images(project, train, tmp_path):
    (folder := tmp_path / "teacher").mkdir()
    vision.make_vlm(folder, "idefics3", seed=1)
    teacher = ServerThread(project.config(f"--model.name {folder}")).start()
    train(f'{ONE_STEP} --teacher.urls ["{teacher.url}"]')
    teacher.stop()

    [step], found = project.steps(), list(references(project, folder))
    assert step["logprob_gap/mean"] < 1e-5 and len(found) >= 12
    for payload, number, own in found:
        start = sum(len(each.positions) for each in payload.sequences[:number])
        np.testing.assert_allclose(payload.arrays[LOGPROBS][start : start + len(own)], own, atol=1e-4)
