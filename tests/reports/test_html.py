import html
import json
import os
import re
import subprocess
from html.parser import HTMLParser

from quantledger.pipeline.reporting import render
from tests import stock
from tests.reporting import RECEIPT, altered, metrics, opened, record
from tests.scripted_server import Status, honest, serving

ODD_NAME = '<script>alert(1)</script><img src="x"> $a^$ {{7*7}} 模型\u202e'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [found[attribute] for _, found in self.tags if attribute in found]

    @property
    def plots(self):
        return [found["aria-label"] for tag, found in self.tags if "viewbox" in found]


def test_the_page_has_every_plot_and_each_links_to_its_record(audited):
    source = render(opened(audited), "html")
    page = Page(source)
    assert page.plots == [
        *("KLD against file size", "KLD by domain", "Paired ratio by domain", "Window by window"),
        *("The tail", "Reliability", "Gain by layer", "Gain by tensor"),
        *("Memory over time", "Peak memory"),
    ]
    ids = page.values("id")
    assert len(ids) == len(set(ids))
    assert {*page.values("href"), *re.findall(r"url\((.*?)\)", source)} <= {
        "data:,",
        *(f"#{name}" for name in ids),
    }
    assert page.values("src") == []
    anchor = re.search(r'<figcaption>.*?href="#(.*?)"', source)[1]
    (summary,) = (each for each in opened(audited).predicate.records if each.stage == "quality")
    assert summary.hash in source.partition(f'id="{anchor}"')[2].partition("</details>")[0]


def test_sections_with_no_data_are_left_out(done):
    headings = re.findall("<h2>(.*?)</h2>", done("report", RECEIPT, "--format", "html").out)
    assert [each for each in headings if each != "Memory"] == [
        *("What the verdict rests on", "Other figures", "Lineage", "Environment", "Records")
    ]


def oddly_named(predicate):
    found = record(predicate, "quality")["metrics"]
    for each in found["candidates"]:
        each["domains"][ODD_NAME] = each["domains"].pop("first")
    record(predicate, "healed/tensors")["metrics"]["tensors"][0]["name"] = f"blk.0.{ODD_NAME}"
    record(predicate, "q4")["environment"]["cpu"] = ODD_NAME
    predicate["artifacts"]["healed"]["path"] = ODD_NAME.replace("/", "") + "x" * 90
    predicate["verdicts"][0] |= {"outcome": "overridden", "override": ODD_NAME}


def test_names_stay_text(audited):
    page = Page(render(altered(audited, oddly_named), "html"))
    assert not {tag for tag, _ in page.tags} & {"script", "img"}
    assert ODD_NAME.replace("\u202e", "\\u202e") in page.text
    assert "\u202e" not in page.text


def test_figures_with_no_spread_and_no_intervals_still_draw(audited):
    def change(predicate):
        found = record(predicate, "quality")["metrics"]
        for each in found["candidates"]:
            for part in (each, *each["domains"].values(), *each["per_window"]):
                part["mean_kld"] = 0
            each |= {"intervals": {}, "perplexity": None, "max_kld": 0}
            each["kld_percentiles"] = dict.fromkeys(each["kld_percentiles"], 0)
        for pair in found["pairs"]:
            for part in (pair["metrics"], *pair["domains"].values()):
                part["mean_kld"] |= {"ratio": None, "ratio_interval": None}

    page = Page(render(altered(audited, change), "html"))
    assert "The tail" in page.plots
    assert "no interval" in page.text
    assert not re.search(r"\b(nan|None)\b", page.text)


# The page may run no script, so another one frames it and measures it.
_FRAMES = """<body><iframe src="r.html" width="360"></iframe>
<iframe src="r.html" width="1200"></iframe>
<script>onload = () => document.body.textContent = JSON.stringify(Array.from(frames, frame => {
  const all = selector => [...frame.document.querySelectorAll(selector)];
  const grey = colour => colour.match(/\\d+/g).slice(0, 3).reduce((sum, n) => sum + n / 3, 0);
  const style = selector => frame.getComputedStyle(all(selector)[0]);
  const root = frame.document.documentElement;
  return {
    overflow: root.scrollWidth - root.clientWidth,
    narrowest: Math.min(...all(".plots svg").map(svg => svg.getBoundingClientRect().width)),
    page: grey(style("body").backgroundColor),
    lettering: grey(style(".plots text").fill),
    loaded: frame.performance.getEntriesByType("resource").length,
  };
}))</script>"""


def test_in_a_browser_in_light_and_dark_on_a_phone_and_a_desk(audited):
    audited.write("r.html", render(altered(audited, oddly_named), "html"))
    frames = audited.write("frames.html", _FRAMES)
    command = [
        stock.tool("chromium"),
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--allow-file-access-from-files", f"--user-data-dir={audited / 'profile'}"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    for dark in (False, True):
        scheme = f"--blink-settings=preferredColorScheme={0 if dark else 1}"
        done = subprocess.run(
            [*command, scheme, "--dump-dom", frames.as_uri()],
            capture_output=True,
            text=True,
            timeout=120,
            check=True,
        )
        phone, desk = json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout)[1]))
        for seen in (phone, desk):
            assert (seen["overflow"], seen["loaded"]) == (0, 0)
            assert seen["narrowest"] > 280
            assert (seen["page"] < 128) == dark
            assert abs(seen["page"] - seen["lettering"]) > 120


SWEEP = """
[engines.there]
api = "openai"
url = "{url}"

[stages.speed]
kind = "sweep"
engines = ["there"]
levels = [1, 2]
runs = 2
max_tokens = 8
prompt_tokens = 32
"""


def test_a_void_level_is_shown_as_void_and_gives_no_figure(project):
    def fails_once(request):
        return Status(500, "no room") if len(server.requests) == 2 else honest(request)

    with serving(fails_once) as server:
        project.plan(SWEEP.format(url=server.url))
        project("run", status=None)
    source = project("report", RECEIPT, "--format", "html").out
    assert Page(source).plots[:3] == [
        "Throughput",
        "Speed of one stream",
        "Time to the first token",
    ]
    throughput = Page(source.partition("<svg")[2].partition("</svg>")[0])
    assert throughput.text.count("void") == 1
    for form in ("md", "html", "card"):
        assert "void: " in project("report", RECEIPT, "--format", form).out
    figures = {each["name"]: each for each in project("report", RECEIPT, "--json").json["figures"]}
    void, sound = (figures[f"speed.there.prompt32.level{n}.total_tok_s"] for n in (1, 2))
    assert void["value"] is None
    assert sound["value"] == metrics(project, "speed")["levels"][1]["total_tok_s"]
    assert "unbound" in sound["labels"]
