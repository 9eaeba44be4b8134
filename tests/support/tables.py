"""Save rows in each file format, and read them back through Dataset."""

import csv
import json

from reelrl.config import load_settings
from reelrl.data.dataset import Dataset
from samples import write_rows


def save(path, rows):
    """Save rows in the format of the path's suffix. CSV cells hold lists and structs as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    if path.suffix == ".parquet":
        return write_rows(path, [dict.fromkeys(columns) | row for row in rows])
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(
                {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in r.items()} for r in rows
            )
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        else:
            json.dump(rows, file, indent=2, ensure_ascii=False)
    return path


def read(path, *arguments, split="train"):
    return list(Dataset(load_settings(arguments).data, split, [str(path)]))


def essence(question):
    """Return what the model and the built-in rewards see of a question, wherever its media are stored."""

    def content(source):
        return (
            list(map(content, source)) if isinstance(source, tuple) else getattr(source, "read_bytes", lambda: source)()
        )

    media = [(ref.kind, content(ref.source), ref.options) for ref in question.media]
    return question.id, question.source, question.messages, media, question.answer
