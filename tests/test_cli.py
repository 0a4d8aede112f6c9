import csv
import html.parser
import shutil
from pathlib import Path

import pytest
from PIL import Image

import mechkit
from tests.helpers import moved, photograph

pytestmark = pytest.mark.usefixtures("pair")
HOSTILE = '=HYPERLINK("x")<img src=x onerror=alert(1)>'
CLASSIFIER = """
import torch
def model(images):
    return 20 * torch.eye(18)[:1].expand(len(images), -1)
"""


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_estimate_gives_the_numbers_that_python_does(cli):
    [row] = cli.rows("estimate", "a.png", "b.png", "--csv", "out.csv")
    assert row == mechkit.estimate("a.png", "b.png")[0].to_dict()
    assert list(row) == [
        "source",
        "target",
        "params",
        "matrix",
        "score",
        "status",
        "error_px",
        "overlap",
        "reason",
    ]
    assert row["params"]["angle"] == pytest.approx(30, abs=0.1)
    [saved] = read_csv("out.csv")
    assert (float(saved["angle"]), float(saved["m02"])) == (
        row["params"]["angle"],
        row["matrix"][0][2],
    )
    assert cli("estimate", "a.png", "b.png").stdout.startswith(
        "a.png -> b.png  ok  score=1.00  angle="
    )


def test_classify_gives_the_numbers_that_python_does(cli):
    [row] = cli.rows("classify", "b.png", "--references", "glyphs", "--per-class", 5, "--seed", 3)
    assert row == mechkit.classify("b.png", "glyphs", per_class=5, seed=3)[0].to_dict()
    assert list(row) == [
        "query",
        "label",
        "score",
        "status",
        "decided_by",
        "reference",
        "params",
        "reason",
    ]
    assert row["label"] == "2"


@pytest.mark.parametrize(
    "command", [("estimate", "a.png", "inbox"), ("classify", "inbox", "--references", "glyphs")]
)
def test_an_unreadable_file_gets_its_own_row(cli, caplog, command):
    Path("inbox").mkdir()
    shutil.copy("b.png", "inbox/1.png")
    Path("inbox/2.png").write_text("oops")
    Image.open("b.png").resize((50, 50)).save("inbox/3.JPG")
    rows = cli.rows(*command)
    assert [row["status"] for row in rows] == ["ok", "unreadable", "ok"]
    assert (rows[1]["score"], rows[1]["params"]) == (None, None)
    assert "2.png" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train rotaton", "Did you mean 'rotation'?"),
        ("train rotation --learner magic", "Choose from:"),
        ("train rotation --range angle=90:-90", "reversed. Write -90:90"),
        ("train rotation --range angel=0:1", "Did you mean 'angle'?"),
        ("train rotation --range angle=9", "angle=-180:180"),
        ("train scale --range scale=0:2", "above 0"),
        ("train rotation --data mnst", "Did you mean 'mnist'?"),
        ("train rotation --data mnist", "mnist:test"),
        ("train rotation --size 4000", "Choose 16 to 128"),
        ("train rotation --setting batch=many", "Bad setting"),
        ("train rotation --setting batch=100000000", "limit of 65,536"),
        ("train rotation --setting widths=[8,9000000,8,8]", "500 million weights"),
        ("evaluate --data glyphs --pairs 10000000000", "limit of 1,000,000"),
        ("estimate a.png b.png --range dx=-1e39:1e39", "limit of -1e+06:1e+06"),
        ("train rotation --device abacus", "Try `cpu`"),
        ("train rotation --out a.png/model", "Cannot write"),
        ("train viewpoint --learner capsule --size 16", "--data cars"),
        ("estimate a.png c.png", "no file or folder c.png"),
        ("estimate a.png b.png --model gone.safetensors", "mechkit train"),
        ("estimate a.png b.png --range dx=5:-5", "Write -5:5"),
        ("apply scale a.png --set scale=0 --out c.png", "above 0"),
        ("apply scale a.png --out c.xyz", "End the name with"),
        ("apply scale a.png --model rotation --out c.png", "learned 'rotation'"),
        ("apply scale a.png --out a.png", "overwrite an input"),
        ("estimate a.png b.png --csv ./b.png", "overwrite an input"),
        ("classify b.png --references a.png --report a.png", "overwrite an input"),
        ("evaluate --data a.png --plot a.png", "overwrite an input"),
        ("train rotation --data a.png --out a.png", "overwrite an input"),
        ("--plugin gone.py plugins", "gone.py"),
    ],
)
def test_a_mistake_exits_2_with_cause_and_remedy(cli, arguments, message):
    result = cli(*arguments.split(), exit_code=2)
    assert message in result.stderr
    assert not result.stdout


def test_the_report_shows_the_evidence_least_certain_first(cli):
    Path("inbox").mkdir()
    shutil.copy("b.png", "inbox/sure.png")
    Image.effect_noise((28, 28), 60).save("inbox/unsure.png")
    cli("classify", "inbox", "--references", "glyphs", "--report", "why.html")
    page = Page("why.html")
    assert page.text.index("unsure.png") < page.text.index("Why “2”?")
    pictures = [attributes for tag, attributes in page.tags if tag == "img"]
    assert {"Query", "Best reference", "Reconstruction", "Difference"} <= {
        p["alt"] for p in pictures
    }
    assert all(picture["src"].startswith("data:image/png") for picture in pictures)


def test_a_settled_answer_has_evidence_only_under_a_report(cli):
    Path("mine.py").write_text(CLASSIFIER)
    command = [
        "classify",
        "b.png",
        "--references",
        "glyphs",
        "--classifier",
        "mine:model",
        "--threshold",
        "0.9",
    ]
    [bare], [explained] = cli.rows(*command), cli.rows(*command, "--report", "why.html")
    assert (bare["decided_by"], bare["label"], bare["reference"]) == ("classifier", "2", None)
    assert explained["decided_by"] == "classifier"
    assert explained["params"]["angle"] == pytest.approx(30, abs=1)


def test_names_and_labels_stay_plain_text(cli):
    Path("classes").mkdir()
    shutil.copy("a.png", f"classes/{HOSTILE}.png")
    shutil.copy("b.png", "@cmd\x1b[2J.png")
    result = cli(
        "classify",
        "@cmd\x1b[2J.png",
        "--references",
        "classes",
        "--report",
        "r.html",
        "--csv",
        "r.csv",
    )
    [row], page = read_csv("r.csv"), Page("r.html")
    assert (row["label"], row["query"][:2]) == (f"'{HOSTILE}", "'@")
    assert HOSTILE in page.text
    assert not [attributes for _, attributes in page.tags if "onerror" in attributes]
    assert r"\x1b[2J" in result.stdout


def test_evaluate_compares_with_and_without_the_engine(cli):
    [row] = cli.rows(
        "evaluate",
        "--model",
        "rotation",
        "--data",
        "glyphs",
        "--pairs",
        100,
        "--plot",
        "p.png",
        "--csv",
        "e.csv",
    )
    assert row["errors"][0]["median"] == float(read_csv("e.csv")[0]["median"]) < 0.1
    assert (
        row["accuracy"]["with the engine"] > 0.9 > 0.7 > row["accuracy"]["references as they are"]
    )
    assert Image.open("p.png").height > 600


def test_rows_line_up_give_their_reasons_and_are_counted(cli):
    shutil.copy("b.png", "a longer name.png")
    Image.new("L", (28, 28)).save("c.png")
    result = cli("estimate", "a.png", "a longer name.png", "c.png")
    first, second = result.stdout.splitlines()
    assert first.index("  ok") == second.index("  blank")
    assert second.endswith("(the target is one flat colour)")
    assert result.stderr.endswith("2 rows: 1 ok, 1 blank\n")


def test_a_plugin_may_be_named_after_the_command(cli):
    swirl = Path(__file__).parent.parent / "examples/swirl/mechkit_swirl.py"
    [row] = cli.rows("apply", "swirl", "a.png", "--out", "c.png", "--plugin", swirl)
    assert row["params"] == {"angle": 0}
    assert "gone.py" in cli("plugins", "--plugin", "gone.py", exit_code=2).stderr


def test_the_report_of_pairs_shows_each_alignment_and_keeps_names_as_text(cli):
    Image.fromarray(photograph(150, 200)).save("scene.png")
    Image.fromarray(moved(photograph(150, 200), 20, 1.1)).save(f"{HOSTILE}.png")
    Path("bad.png").write_text("oops")
    cli("estimate", "scene.png", f"{HOSTILE}.png", "bad.png", "--report", "pairs.html")
    page = Page("pairs.html")
    assert page.text.index("bad.png") < page.text.index(HOSTILE)
    shown = [attributes["alt"] for tag, attributes in page.tags if tag == "img"]
    assert shown == ["Source", "Target", "Overlay", "Difference", "Matches"]
    agrees = ["class" in attributes for tag, attributes in page.tags if tag == "circle"]
    assert sum(agrees) > 0.8 * len(agrees) > 100
