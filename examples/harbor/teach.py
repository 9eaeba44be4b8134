"""Write SFT rows that teach a small model the JSON in which Harbor's terminus-2 agent wants its commands."""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

TEMPLATE = ".venv/harbor/lib/*/site-packages/harbor/agents/terminus_2/templates/terminus-json-plain.txt"
SCREEN = "Current Terminal Screen:\nroot@sandbox:/app#"
# None of these words and file names is in a sample task, apart from the colour.
WORDS = ("river", "done", "yes", "ready", "cloud", "seven", "table", "light", "north", "music")
FILES = ("notes.txt", "list.txt", "names.txt", "input.txt", "words.txt", "log.txt")
OUTPUTS = ("result.txt", "answer.txt", "a.txt", "output.txt", "new.txt", "b.txt")
COLOURS = ("red", "green", "blue", "yellow")


def draw(path: Path, colour: str, dice: random.Random) -> str:
    image, (x, y), size = Image.new("RGB", (128, 128), "white"), dice.choices(range(8, 40), k=2), dice.randint(56, 80)
    pen = ImageDraw.Draw(image)
    dice.choice([pen.ellipse, pen.rectangle])((x, y, x + size, y + size), fill=colour)
    image.save(path)
    return path.name


def make_row(number: int, template: str, out: Path) -> dict:
    dice = random.Random(number)
    word, source, target, colour = map(dice.choice, (WORDS, FILES, OUTPUTS, COLOURS))
    instruction, command = [
        (f"Write the word {word} to {target}.", f"echo {word}"),
        (f"Write the number of lines in {source} to {target}.", f"wc -l < {source}"),
        (f"Write the sorted lines of {source} to {target}.", f"sort {source}"),
        (f"Write the colour of the shape in this picture to {target}, as one word.", f"echo {colour}"),
    ][number % 4]
    images = [draw(out / f"{number}.png", colour, dice)] if "picture" in instruction else []
    commands = [{"keystrokes": f"{command} > {target}\n", "duration": 0.1}]
    reply = {"analysis": "", "plan": "", "commands": commands, "task_complete": True}
    prompt = "<image>" * len(images) + template.format(instruction=instruction, terminal_state=SCREEN)
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": json.dumps(reply)}]
    return {"messages": messages, "images": images}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--template", type=Path, default=next(Path().glob(TEMPLATE), None), help="terminus-2's prompt")
    options = parser.parse_args()
    if not options.template:
        parser.error("Harbor is not in .venv/harbor; run `make harbor`, or give --template")
    options.out.mkdir(parents=True, exist_ok=True)
    rows = (make_row(number, options.template.read_text(), options.out) for number in range(options.rows))
    (options.out / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
