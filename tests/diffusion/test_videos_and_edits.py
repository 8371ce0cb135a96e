"""What rewards, the run folder and the report make of videos and edits."""

import asyncio
import base64
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image, ImageSequence

from orchestrator.monitor.image_log import read_index
from orchestrator.monitor.report import write_report
from orchestrator.rewards.judge import ImageJudge
from shared.errors import InputError
from shared.modeling.image_scorer import ImageScorer
from shared.modeling.vision.videos import animated_png, evenly_spaced
from tandem.rollouts import Filters, show_rollouts
from tests.diffusion.test_rewards import IMAGES, check, scorers  # noqa: F401
from tests.support.marks import exhaustive

SHORT = "--max-steps 1 --groups-per-step 1 --group-size 2"


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def frames_in(file):
    return [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(Image.open(file))]


def opened(url):
    return io.BytesIO(base64.b64decode(url.partition(",")[2]))


def images_of_report(project):
    """Those in the table of evaluation seeds, and those after it, each with its file's name."""
    write_report([project.run.root], project.run.report)
    parts = project.run.report.read_text().partition("<body>")[2].rpartition("</table>")[::2]
    return [[(name, opened(url)) for url, name in re.findall(r'<img src="(.*?)" alt="(.*?)"', each)] for each in parts]


@pytest.fixture
def judge():
    """The settings for one that gives a point for each image that it is shown, and its requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            verdict = sum(part["type"] == "image_url" for part in body["messages"][1]["content"])
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": f"<score>{verdict}</score>"}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "model": "wise"}, requests
        server.shutdown()


def shown_to_judge(request):
    parts = request["messages"][1]["content"]
    texts = [part["text"] for part in parts if part["type"] == "text"]
    return texts, [frames_in(opened(part["image_url"]["url"]))[0] for part in parts if part["type"] == "image_url"]


def test_frames_are_chosen_from_the_first_to_the_last():
    assert [evenly_spaced(range(9), limit) for limit in (1, 2, 3, 20)] == [[4], [0, 8], [0, 4, 8], list(range(9))]


def test_an_animated_png_keeps_every_frame_and_pixel():
    large = np.random.default_rng(0).integers(256, size=(2, 150, 200, 3), dtype=np.uint8)  # several chunks each
    pixels = large[[0, 0, 1]]
    file = io.BytesIO(animated_png([saved(Image.fromarray(each)) for each in pixels], 12.5))
    assert np.array_equal(frames_in(file), pixels) and Image.open(file).info["duration"] == 80


def test_the_image_scorer_gives_a_video_the_mean_of_some_frames(scorers):  # noqa: F811
    scorer = ImageScorer(str(scorers / "clip"), max_frames=3)

    async def main():
        return await asyncio.gather(scorer(IMAGES, "a"), *(scorer([each], "a") for each in IMAGES[::2]))

    video, *pictures = asyncio.run(main())
    assert video == pytest.approx(np.mean(pictures), abs=1e-6) and np.ptp(pictures) > 1e-3


def test_a_judge_sees_some_frames_in_order(judge):
    args, requests = judge
    ask = ImageJudge(**args, rubric="Is it {{ prompt }}, {{ tag }}?", max_frames=3)
    assert asyncio.run(ask(IMAGES, "a <b>", tag="moving")) == 0.3
    texts, images = shown_to_judge(requests[0])
    assert texts == ['{"prompt": "a \\u003cb>"}', "Frame 1 of 5:", "Frame 3 of 5:", "Frame 5 of 5:"]
    assert np.array_equal(images, IMAGES[::2]) and "Is it a <b>, moving?" in requests[0]["messages"][0]["content"]


@pytest.mark.parametrize("kind", ["kontext"])
def test_the_check_gives_a_reward_the_rows_source_image(project, kind):
    Image.new("RGB", (24, 20), (7, 9, 0)).save(project.folder / "source_0.png")
    project.set_reward("def many_a(image, source_image): return source_image.getpixel((1, 2))[0] + source_image.width")
    assert "a grey image: many_a 23\n" in check(project)[0]


@pytest.mark.parametrize("kind", ["wan"])
def test_a_reward_for_pictures_is_refused_for_videos(project, kind):
    project.set_reward("def many_a(image): return 1")
    with pytest.raises(InputError, match="makes videos: let it take `frames`"):
        check(project)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wan"])
def test_a_run_of_videos(project, train, kind, tmp_path):
    project.set_reward(
        "def many_a(videos): return [frames[-1].getpixel((1, 2))[0] + 1000 * len(frames) for frames in videos]"
    )
    project.configure(reward=["rewards.py:many_a", "jpeg_compressibility"])
    assert "a grey video: many_a 5.13e+03\n" in check(project)[0]
    train(f"{SHORT} --diffusion.fps 4")
    for picture in read_index(folder := project.run.train_images / "step_1"):
        frames = frames_in(folder / picture.file)
        size = np.mean([len(saved(Image.fromarray(each), "JPEG", quality=95)) for each in frames])
        assert picture.reward == pytest.approx(int(frames[-1][2, 1, 0]) + 5000 - size / 1000, abs=1e-6)
    grid, extremes = images_of_report(project)
    assert [name for name, _ in grid[:3]] == ["letters_0_0.png", "letters_0_0.png", "letters_1_0.png"]
    for _, file in (grid[0], extremes[0]):
        (video := Image.open(file)).load()
        assert (video.n_frames, video.info["duration"]) == (5, 250)
    show_rollouts(project.run.root, Filters(), 0, tmp_path / "copies")
    assert [len(frames_in(path)) for path in (tmp_path / "copies").iterdir()] == [5, 5]


@pytest.mark.parametrize("kind", [pytest.param("kontext", marks=exhaustive)])
def test_a_run_of_edits(project, train, judge, kind, tmp_path):
    args, requests = judge
    project.set_reward(
        "def many_a(image, source_image): return image.getpixel((1, 2))[0] - 2 * source_image.getpixel((1, 2))[0]\n"
        "def theirs(images, ref_images): return [each.getpixel((0, 0))[1] for each in ref_images], {}"
    )
    Image.new("RGB", (24, 20), (7, 9, 0)).save(project.folder / "source.png")
    for name in ("train.jsonl", "test.jsonl"):
        project.write_data(name, [{"prompt": "a", "photo": "source.png"}])
    project.configure(
        reward=["rewards.py:many_a", "rewards.py:theirs", {"function": "judge", "args": args | {"rubric": "?"}}]
    )
    train(SHORT)
    for picture in read_index(folder := project.run.train_images / "step_1"):
        [image] = frames_in(folder / picture.file)
        assert picture.reward == pytest.approx(int(image[2, 1, 0]) - 14 + 9 + 0.2)
        assert any(np.array_equal(shown_to_judge(each)[1][1], image) for each in requests)
    texts, (source, _) = shown_to_judge(requests[0])
    assert texts[1].startswith("The source") and source.shape == (16, 16, 3) and (source == (7, 9, 0)).all()
    grid, extremes = images_of_report(project)
    assert [name for name, _ in grid] == ["letters_0_source.png", "letters_0_0.png", "letters_0_0.png"]
    assert [name.endswith("_source.png") for name, _ in extremes] == [True, False] * 4
    assert np.array_equal(frames_in(grid[0][1])[0], source)
    show_rollouts(project.run.root, Filters(), 0, tmp_path / "copies")
    [copy] = (tmp_path / "copies").glob("*_source.png")
    assert np.array_equal(frames_in(copy)[0], source) and len(list(copy.parent.iterdir())) == 3
