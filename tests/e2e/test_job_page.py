"""--html on a run, in a real browser."""

import html
import json
import re

import pytest

from harness import BUILD, wait_until
from jobs import WORKER, finish, start_training

# What a reader would see, as the browser has laid it out.
READER = """
<iframe src="job.html" style="width: WIDTHpx; height: 800px" onload="read(this.contentDocument)"></iframe>
<script>
function read(page) {
  const texts = selector => [...page.querySelectorAll(selector)].map(element => element.textContent);
  const boxes = [...page.querySelectorAll("svg text")].map(label => label.getBoundingClientRect());
  const collide = (a, b) =>
    a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 3 && b.top < a.bottom - 3;
  document.body.textContent = JSON.stringify({
    text: page.body.innerText,
    sections: texts("h2"),
    labels: texts("svg text"),
    blocks: texts("svg title"),
    collisions: boxes.filter((a, place) => boxes.slice(0, place).some(b => collide(a, b))).length,
    too_wide: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    height: page.documentElement.scrollHeight,
    outside: page.querySelectorAll("script, img, link:not([href^='data:']), [src]").length,
    reloads: page.querySelectorAll("meta[http-equiv=refresh]").length == 1,
  });
}
</script>
"""


@pytest.fixture
def browse(box, lab):
    """On a host with no network, so the page can need nothing."""
    host = lab.host("reader")

    def read(width=1280):
        reader = box.write("reader.html", READER.replace("WIDTH", str(width)))
        flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"]
        # Chromium makes a socket in TMPDIR, and the sandbox's is too long a path for one.
        dom = box.spawn([*host, "chromium", *flags, reader.as_uri()], {"TMPDIR": None}).ends_with(0).out
        page = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
        assert (page["collisions"], page["too_wide"], page["outside"]) == (0, False, 0)
        return page

    return read


def page_says(box, words):
    return wait_until(lambda: box.exists("job.html") and words in (box.directory / "job.html").read_text(), words)


@pytest.mark.slow
def test_the_page_follows_a_job_of_4_ranks_through_a_slow_rank_and_a_failure(box, browse):
    job = start_training(box, 4, "ddp", flags=["--html=job.html"])
    box.write("slow", "2 host 0.3")
    page_says(box, "slowed by")
    page = browse()
    assert page["text"].startswith("Running, slowed by rank 2\n")
    assert page["reloads"]
    late = {title.split(":")[0] for title in page["blocks"] if re.search(r"up to [1-9]\d%", title)}
    assert late == {"rank 2"}

    box.write("slow", "1 host 'no number'")
    job.ends_with(1)
    page = browse(width=700)
    assert page["text"].startswith("Failed, with status 1\n")
    assert [*page["sections"][:1], *page["sections"][-3:]] == ["Timeline", "Checks", "Findings", "The failure"]
    assert "ValueError" in page["text"]
    assert "in delay" in page["text"]
    assert not page["reloads"]


@pytest.mark.slow
def test_the_page_of_2048_ranks_is_short_and_singles_out_the_slow_one(box, browse):
    assert box.spawn([BUILD / "swarm", 256, 20, "--html=job.html"]).ends_with(0).json["alarms"] == []
    page = browse()
    assert page["labels"][:4] == ["attempts", "attempt 0", "events", "rank 1365"]
    assert "ranks 1920-2047" in page["labels"]
    assert "rank 1365 on gpu170" in page["text"]
    assert page["height"] < 2500


@pytest.mark.slow
def test_a_workers_text_stays_text(box, browse):
    junk = "</pre><script>alert(1)</script><img src=x>"
    box.run("--html=job.html", f"--rdzv-id={junk}", box.script(f"raise ValueError({junk!r})"), status=1)
    assert browse()["text"].count(junk) >= 2


def test_the_page_is_kept_current_across_a_restart(box):
    script = box.script("assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1', 'a first try'" + WORKER)
    job = box.start("--nodes=2", "--max-restarts=1", "--html=job.html", script)
    page_says(box, "attempt 1")
    page_says(box, "<h1>Running</h1>")
    finish(box, job)
    page = (box.directory / "job.html").read_text()
    assert "<h1>Succeeded</h1>" in page
    assert "a first try" in page.split("The last failure")[1]


def test_a_page_that_cannot_be_written_does_not_fail_the_job(box):
    box.write("out/keep", "")
    job = box.run("--html=out/job.html", box.script("os.rename('out', 'moved')"))
    assert job.err.count("cannot write") == 1
